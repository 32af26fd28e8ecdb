"""`autotune record`: a program's calls, as a workload."""
