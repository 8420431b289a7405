description: Train on PGD, test on four other attacks (Table I, right).
kind: cross_attack
detectors:
  - rpd
  - rpd_one_view
  - msp
  - geodetect_knn
  - geodetect_mahalanobis
  - geodetect_kde
  - geodetect_lid
train_attacks: [pgd]
attacks: [mifgsm, cw, flow, autoattack]
