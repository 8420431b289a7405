description: RobustBench's CIFAR-10 threat model in L∞, 8/255, under AutoAttack.
kind: cross_attack
datasets: [cifar10]
eps: 8/255
attacks: [autoattack]
