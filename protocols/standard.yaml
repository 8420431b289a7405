description: Train and test on the same attack (Table I, left, and Table IV).
kind: standard
detectors:
  - rpd
  - rpd_one_view
  - msp
  - geodetect_knn
  - geodetect_mahalanobis
  - geodetect_kde
  - geodetect_lid
attacks: [pgd, mifgsm, cw, flow, autoattack]
sizes:
  quick: {train: 25}  # every attack is made on the training images too
