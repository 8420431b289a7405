description: The attacker knows the detector, and wants a wrong label with no flag (Table II).
kind: adaptive_attack
detectors:
  - rpd
  - msp
  - geodetect_knn
  - geodetect_mahalanobis
  - geodetect_kde
  - geodetect_lid
train_attacks: [pgd]
attacks:
  - ensemble
  - pgd
  # A detector may flag confidence itself, and the distance matters less here than the score.
  - {name: cw, label: cw, confidence: 2, patience: 3}
  - flow
eps: 10/255
curve: [1/255, 2/255, 4/255]
steps: 20
queries: 50
sizes:
  quick:
    detectors: [rpd, msp, geodetect_knn]
    attacks: [ensemble]
    curve: []
    test: 16
  leaderboard: {test: 50}
