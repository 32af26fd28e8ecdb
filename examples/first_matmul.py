"""Dispatch a matmul from a database that `make run` has swept: python examples/first_matmul.py DATABASE"""

import os
import sys

import torch

ON_GPU = torch.cuda.is_available()
if not ON_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Before Triton is imported.

from autotune import dispatch  # noqa: E402

dispatch.configure(db=sys.argv[1])

device, (tokens, outputs, inputs) = ("cuda", (16, 768, 3072)) if ON_GPU else ("cpu", (16, 64, 128))
x = torch.randn(tokens, inputs, dtype=torch.float16, device=device)
weight = torch.randn(outputs, inputs, dtype=torch.float16, device=device) / inputs**0.5

y = dispatch.matmul(x, weight.T)

torch.testing.assert_close(y, x @ weight.T, atol=5e-3, rtol=5e-3)
print(dispatch.explain(dispatch.matmul, x, weight.T))
print(f"The result matches PyTorch's. Calls: {dispatch.stats()}")
