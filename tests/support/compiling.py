"""Runs in a process of its own, since one that interprets cannot compile."""

import ctypes
import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from autotune_kernels import launch, scratch
from autotune_kernels.arguments import filled
from autotune_kernels.gemm.op import GEMM


def compiled(problem, config, gpu):
    kernel = GEMM.call(problem, config, gpu).compile_for(gpu)
    with tempfile.NamedTemporaryFile() as cubin:
        Path(cubin.name).write_bytes(kernel.asm["cubin"])
        dump = [triton.knobs.nvidia.cuobjdump.path, "-sass", "-res-usage", cubin.name]
        sass = subprocess.run(dump, capture_output=True, text=True, check=False).stdout
    return SimpleNamespace(ptx=kernel.asm["ptx"], sass=sass, shared=kernel.metadata.shared, hash=kernel.hash)


def launches(problem, config, gpu):
    """What the fake driver is sent by Triton's own launch and by a bound one, for two sets of tensors."""
    from triton.backends.nvidia.driver import CudaDriver

    sys.setdlopenflags(os.RTLD_LAZY)  # The fake defines only the functions that get called.
    driver, library = CudaDriver(), ctypes.CDLL("libcuda.so.1")
    driver.get_current_device, driver.get_current_stream = lambda: 0, lambda device: 0
    driver.get_current_target = lambda: GPUTarget("cuda", gpu.capability, 32)
    triton.runtime.driver.set_active(driver)
    library.last_launch.restype = ctypes.c_char_p

    call, harness = GEMM.call(problem, config, gpu), GEMM.harness(replace(problem, given=None), torch.device("cpu"))
    workspace = scratch.allocate(call.scratch, torch.device("cpu")) if call.scratch else ()
    scratch.workspace_for = lambda *_: SimpleNamespace(tensors=workspace)
    bound = launch.compiled_launch(call, 0, lambda device: 0)
    sets, seen = (
        [
            (*harness.inputs(), *weights[: 2 * ("alpha" in problem.slots)], harness.output())
            for weights in ((2, 0.5), (0.1, -1))
        ],
        [],
    )
    for tensors in (*sets, sets[0]):
        arguments = filled(call.arguments, (*tensors, *workspace))
        kernel = call.kernel[(call.programs,)](*arguments, **call.constants, **call.options)
        library.expect(bytes(_parameter_sizes(kernel.asm["ptx"])))
        call.kernel[(call.programs,)](*arguments, **call.constants, **call.options)
        theirs = library.last_launch()
        bound(*tensors)
        seen.append((theirs, library.last_launch()))
    return seen


def _parameter_sizes(ptx):
    signature = ptx[ptx.index(".entry") :].split(")")[0]
    return [128 if "[128]" in line else 8 if "64" in line.split()[1] else 4 for line in signature.splitlines()[1:]]
