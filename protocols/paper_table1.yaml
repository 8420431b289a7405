description: Table I as the paper ran it, on whole datasets with its checkpoints. It needs GPUs.
kind: paper_table1
size: paper
threat_model: published
precision: exact
seeds: [0, 1, 2]
datasets: [cifar10, stl10, tiny_imagenet]
backbones:
  - ViT-B-16:laion2b_s34b_b88k
  - ViT-B-32:laion2b_s34b_b79k
  - convnext_base_w:laion2b_s13b_b82k_augreg
detectors: [rpd]
train_attacks: [pgd]
attacks:
  - pgd
  - {name: cw, label: cw, patience: 0}  # every one of its 200 steps
  - mifgsm
  - flow
  - autoattack
