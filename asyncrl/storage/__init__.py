"""A run's folder: its files, its checkpoints, and loading what they hold."""
