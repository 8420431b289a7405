description: Whether the response-profile detector depends on its prompts.
kind: cross_attack
train_attacks: [pgd]
attacks: [pgd, mifgsm, cw, flow]
reference: rpd
detectors:
  - rpd
  - {name: rpd, label: 2 prompts a category, per_category: 2}
  - {name: rpd, label: 5 prompts a category, per_category: 5}
  - {name: rpd, label: 2 categories, categories: 2}
  - {name: rpd, label: 4 categories, categories: 4}
  - {name: rpd, label: no template, template: "{}"}
  - {name: rpd, label: low-resolution template, template: "a low resolution picture of {}."}
  - {name: rpd, label: 2 neighbours, neighbours: 2}
  - {name: rpd, label: 20 neighbours, neighbours: 20}
  - {name: rpd, label: second wording, prompts: reworded}
  - {name: rpd, label: meaningless prompts, prompts: meaningless}
  # Your own file: - {name: rpd, label: mine, prompts: my_prompts.yaml}
