"""Adapters for third-party packages."""
