"""Baseline detectors, one per module. They import only the public plugin interface."""
