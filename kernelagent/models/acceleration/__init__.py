"""From a workload to one export, in the main process. Start at `accelerate.py`."""
