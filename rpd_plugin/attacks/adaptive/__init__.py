"""Detector-aware attacks, whose goal is an image that is misclassified and not flagged."""
