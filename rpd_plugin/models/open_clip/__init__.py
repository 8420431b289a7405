"""The open_clip adapter."""
