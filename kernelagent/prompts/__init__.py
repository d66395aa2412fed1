"""What the LLM is told, and how its reply is read."""
