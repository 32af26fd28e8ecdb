"""What the hardware allows a problem, whatever the kernel. Times are in SM clock cycles."""

from autotune_kernels.gemm.problem import GemmProblem
from autotune_kernels.gpu import Gpu

HALF_FLOPS_PER_CYCLE = {80: 2048, 90: 4096, 100: 8192, 103: 8192}
"""Of one SM's tensor cores, by compute capability. Every other card has 1024."""
FMA_FLOPS_PER_CYCLE = 256


def flops_per_cycle(problem: GemmProblem, gpu: Gpu) -> float:
    if problem.uses_fma:
        return FMA_FLOPS_PER_CYCLE
    passes = 3 if problem.precision == "tf32x3" else 1
    return HALF_FLOPS_PER_CYCLE.get(gpu.capability, 1024) * 2 / problem.itemsize / passes


def multiply_cycles(problem: GemmProblem, gpu: Gpu) -> float:
    return problem.flops / (gpu.sms * flops_per_cycle(problem, gpu))


def memory_cycles(traffic: int, gpu: Gpu) -> float:
    return traffic * gpu.clock_mhz / (gpu.bandwidth_gbps * 1e3)


def limit_us(problem: GemmProblem, gpu: Gpu) -> float:
    """At the card's top clock and nominal bandwidth, neither of which it sustains."""
    return max(multiply_cycles(problem, gpu), memory_cycles(problem.traffic, gpu)) / gpu.clock_mhz
