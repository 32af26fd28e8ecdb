"""Reductions: the sum, max, min, or or xor of each row of a tensor, with the same bits on every run."""
