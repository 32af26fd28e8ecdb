"""A matmul in Helion's language, for `peers.py`. Helion reads the names that it uses from this module's globals."""

import helion.language as hl
import torch
from torch import Tensor


def matmul(a: Tensor, b: Tensor) -> Tensor:
    c = torch.empty([a.size(0), b.size(1)], dtype=a.dtype, device=a.device)
    for rows, cols in hl.tile(c.size()):
        sums = hl.zeros([rows, cols], dtype=torch.float32)
        for terms in hl.tile(a.size(1)):
            sums = torch.addmm(sums, a[rows, terms], b[terms, cols])
        c[rows, cols] = sums
    return c
