"""A problem of SOL-ExecBench or flashinfer-bench, a definition with its workloads, as a task."""
