"""The client for OpenAI-compatible servers. Only `client` and what it imports are slow to load."""
