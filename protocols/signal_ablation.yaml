description: Which of its three signals does view_and_texture need in the worst case?
kind: worst_case
detectors:
  - view_and_texture
  - {name: view_and_texture, label: without label, signals: [drift, texture]}
  - {name: view_and_texture, label: without drift, signals: [label, texture]}
  - {name: view_and_texture, label: without texture, signals: [label, drift]}
  - {name: view_and_texture, label: label alone, signals: [label]}
  - {name: view_and_texture, label: drift alone, signals: [drift]}
  - {name: view_and_texture, label: texture alone, signals: [texture]}
reference: view_and_texture
