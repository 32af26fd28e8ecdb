"""The `swapped` family: a warp-specialised Gluon kernel for sm90 that computes the result's transpose.

The weight fills wgmma's 64 rows, and the tokens are its N, which can be any multiple of 8. Gluon's own operations take
only powers of two, so the loads and the loop over K are PTX, in shared memory that the kernel lays out itself.
"""
