description: RobustBench's ImageNet threat model in L∞, 4/255, under AutoAttack.
kind: cross_attack
datasets: [imagenet]
eps: 4/255
attacks: [autoattack]
