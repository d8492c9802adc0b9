"""A run on disk: its folder, metrics, score summaries and report."""
