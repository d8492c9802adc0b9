"""Plumbing that a reader can skip. Nothing here imports a script."""
