"""nanocapo as a library: `from nanocapo import capo, losses, tree`. See docs/api.md."""

__version__ = "0.2.0"
