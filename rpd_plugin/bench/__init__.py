"""Speed benchmarks against unmodified open_clip, as ratios measured in one process."""
