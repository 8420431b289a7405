"""The stages of an experiment, the tasks that run them, and the executor.

Data flows one way: attack and verify, encode, fit, score, adaptive attack. Each stage has
`get_key`, `run` and `load`. `load` never computes: it raises `CacheMissError`, and the executor
runs what is missing.
"""
