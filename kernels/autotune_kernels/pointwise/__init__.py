"""Pointwise ops: a jitted function of scalars, applied to every element of some broadcast tensors."""
