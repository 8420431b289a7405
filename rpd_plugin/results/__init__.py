"""The result of a run: its schema, its file format and its statistics."""
