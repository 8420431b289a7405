"""Bundled datasets, readers for a user's files, and split selection."""
