description: RobustBench's CIFAR-10 threat model in L2, 0.5, under AutoAttack.
kind: cross_attack
datasets: [cifar10]
train_attacks: [{name: pgd_l2, label: pgd_l2, eps: 0.5}]
attacks: [{name: autoattack_l2, label: autoattack_l2, eps: 0.5}]
