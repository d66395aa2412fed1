"""Builds what a candidate asks of `load_inline`."""
