"""What to optimize: task files and the bundled tasks."""
