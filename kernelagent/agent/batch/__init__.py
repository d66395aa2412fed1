"""Many tasks at once. Each goes through the same search, replay or export as a single run does."""
