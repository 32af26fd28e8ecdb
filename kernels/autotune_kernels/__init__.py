"""What runs: ops, their kernel families and spaces, and launching. Internal to `autotune`.

Describing a kernel needs Triton alone. Only the modules that touch tensors import torch, so that commands which
merely read a database start quickly.
"""
