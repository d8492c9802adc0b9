"""nanocapo as a library: `from nanocapo import capo, losses, tree`. See docs/api.md."""
