"""The content-addressed cache that processes share."""
