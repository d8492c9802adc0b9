"""A run on disk: its folder, metrics, scores and report."""
