"""Where replies come from: an endpoint, offline rounds, or files."""
