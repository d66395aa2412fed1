"""Makes one file of a task and a candidate, which runs without kernelagent."""
