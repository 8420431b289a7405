"""Evaluation protocols: their configuration, one registered class for each kind, and the runner."""
