"""The processes that run the user's workload: once as it is, and from then on confined."""
