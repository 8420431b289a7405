description: Whether attacks that search in low precision are as strong as those in float32.
kind: equal_strength
detectors: [rpd, rpd_one_view, msp, geodetect_knn, geodetect_mahalanobis, geodetect_kde, geodetect_lid]
train_attacks: [pgd]
precision: low
attacks:
  - {name: pgd, label: pgd 2, eps: 2/255}
  - {name: pgd, label: pgd 4, eps: 4/255}
  - {name: pgd, label: pgd 10, eps: 10/255}
  - {name: mifgsm, label: mifgsm 4, eps: 4/255}
  - {name: mifgsm, label: mifgsm 10, eps: 10/255}
  - cw
  - pgd_l2
  - flow
  - low_frequency
  - patch
sizes:
  leaderboard: {test: 1000}
