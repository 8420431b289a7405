description: Unseen kinds of attack against clean and harmlessly edited images; the worst cell ranks.
kind: worst_case
detectors:
  - view_and_texture
  - rpd
  - msp
  - geodetect_knn
  - geodetect_mahalanobis
  - padding
  - noise_drift
  - feature_squeezing
  - layer_mahalanobis
  - logit_energy
  - linear_probe
eps: 10/255
attacks:
  - {name: pgd, label: pgd 2, eps: 2/255}
  - {name: pgd, label: pgd 4, eps: 4/255}
  - {name: pgd, label: pgd 10, eps: 10/255}
  - {name: fgsm, label: fgsm 2, eps: 2/255}
  - {name: fgsm, label: fgsm 4, eps: 4/255}
  - {name: fgsm, label: fgsm 10, eps: 10/255}
  - mifgsm
  - {name: autoattack, test_only: true, limit: 100}
  - {name: transfer, test_only: true, limit: 100}
  - cw
  - {name: cw, label: cw quiet, confidence: 0}
  - pgd_l2
  - flow
  - low_frequency
  - patch
harmless:
  - {name: noise, label: noise 4, eps: 4/255}
  - {name: noise, label: noise 10, eps: 10/255}
  - jpeg
  - blur
  - rescale
  - brightness
sizes:
  quick: {train: 16, val: 8, test: 12}
  leaderboard: {train: 100, val: 50, test: 400}
