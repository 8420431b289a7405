"""A fitted detector with a threshold: fitting, serialization and inference."""
