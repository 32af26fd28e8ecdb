"""Launch every family of the experts' kernels with bad ids and offsets, so that a sanitizer can watch their accesses.

    PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --padding 256 --error-exitcode 1 python tests/experts/sanitize.py

The inputs are made on the CPU, so that none of PyTorch's kernels run. The test suite is too slow under the sanitizer.
"""

import torch

from autotune_kernels.devices import current_device, gpu_of
from autotune_kernels.grouped.op import GROUPED_MM
from autotune_kernels.grouped.problem import GroupedProblem
from autotune_kernels.launch.binding import bind
from autotune_kernels.moe.op import MOE
from autotune_kernels.moe.problem import MoeProblem

DEVICE = current_device()
GPU = gpu_of(DEVICE)
HIDDEN, WIDTH, EXPERTS, TOP_K, ROWS = 200, 136, 12, 3, 301
OFFSETS = (
    *([0, 7, 7, 200, ROWS], [ROWS] * 5, [0] * 5),
    *([-5, 900, 3, 2**31 - 1, -(2**31)], [ROWS, 0, ROWS, 0, ROWS], [300, 200, 100, 50, ROWS + 1]),
)


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(dtype)


def launch_each_family(op, problem, calls):
    for config in {config.family: config for config in reversed(op.ranked_by_cost(problem, GPU))}.values():
        launch = bind(op.call(problem, config, GPU), DEVICE)
        for tensors in calls:
            launch(*(tensor.to(DEVICE) for tensor in tensors))
        print(problem, config.family)


def layers(tokens, fp8):
    shape, dtype = (tokens, TOP_K), torch.float8_e4m3fn if fp8 else torch.bfloat16
    experts = randn(EXPERTS, 2 * WIDTH, HIDDEN, dtype=dtype), randn(EXPERTS, HIDDEN, WIDTH, dtype=dtype)
    scales = (torch.rand(EXPERTS, 3, 2), torch.rand(EXPERTS, 2, 2)) if fp8 else ()
    ranges = (0, EXPERTS), (EXPERTS - 1, EXPERTS), (EXPERTS, EXPERTS + 1), (-EXPERTS, 2 * EXPERTS)
    routings = [torch.randint(*ends, shape) for ends in (*ranges, (-(2**62), 2**62), (2**32, 2**32 + EXPERTS))]
    x, out = randn(tokens, HIDDEN), randn(tokens, HIDDEN)
    calls = [(x, *experts, ids, torch.rand(shape), *scales, out) for ids in routings]
    launch_each_family(MOE, MoeProblem(tokens, HIDDEN, WIDTH, EXPERTS, TOP_K, "bf16", fp8=fp8), calls)


def matmuls(layout):
    m, k = (HIDDEN, ROWS) if layout == "TN" else (ROWS, HIDDEN)
    problem = GroupedProblem(m, WIDTH, k, len(OFFSETS[0]), "bf16", layout)
    a, b = randn(m, k), randn(1 if problem.divides_k else problem.groups, k, WIDTH)
    calls = [(a, b, torch.tensor(offs, dtype=torch.int32), randn(*problem.out_shape)) for offs in OFFSETS]
    launch_each_family(GROUPED_MM, problem, calls)


if __name__ == "__main__":
    for tokens, fp8 in (3, False), (19, False), (ROWS, False), (19, True):
        layers(tokens, fp8)
    for layout in "NT", "NN", "TN":
        matmuls(layout)
    if not GPU.interpreted:
        torch.cuda.synchronize()
