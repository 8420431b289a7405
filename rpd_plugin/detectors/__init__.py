"""The detector interface, the batches that it reads, and its lifecycle."""
