"""The main process's side of the sandbox: leases, the local evaluator, pools of them, and Ray."""
