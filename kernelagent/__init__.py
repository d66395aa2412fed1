"""Turns a PyTorch module into a faster one that its user can trust."""
