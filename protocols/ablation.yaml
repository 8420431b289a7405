description: Which feature groups of the response-profile detector matter (Table V).
kind: ablation
train_attacks: [pgd]
attacks: [pgd]
detectors:
  - {name: rpd, label: category, groups: [category]}
  - {name: rpd, label: category+graph, groups: [category, graph]}
  - {name: rpd, label: category+residual, groups: [category, residual]}
  - {name: rpd, label: category+stability, groups: [category, stability]}
  - {name: rpd, label: category+graph+residual, groups: [category, graph, residual]}
  - {name: rpd, label: category+graph+stability, groups: [category, graph, stability]}
  - {name: rpd, label: full}
