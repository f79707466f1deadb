"""One training run, from `train` to its last checkpoint."""
