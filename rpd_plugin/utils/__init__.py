"""General-purpose helpers with no knowledge of detectors, attacks or protocols."""
