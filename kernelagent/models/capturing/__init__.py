"""Writes tasks for the submodules of a live model. Start at `task_text.py`."""
