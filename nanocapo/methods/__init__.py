"""Methods that plug in as a user's file would, such as `multihop.py:searcher`."""
