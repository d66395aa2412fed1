"""Starts processes, and confines them."""
