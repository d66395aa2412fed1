"""Evaluators on a Ray cluster: `remote` (main process) → `relay` (Ray's driver) → `actor`."""
