"""A warp-specialised kernel for sm90, in Gluon: one warp feeds a ring of shared memory, and warp groups multiply."""
