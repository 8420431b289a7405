"""Faster implementations of open_clip's vision towers for frozen weights."""
