"""Helpers that compile kernels. They run in a child process, since one that interprets cannot compile."""

import ctypes
import functools
import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.tools.tensor_descriptor import TensorDescriptor

import autotune
from autotune.user_kernels import hook, launch_path
from autotune.user_kernels.kernel import TunedKernel
from autotune.user_kernels.problem import UserConfig
from autotune.user_kernels.recorded.replaying import Replay
from autotune.user_kernels.recorded.signature import Signature
from autotune_kernels.gemm.op import GEMM
from autotune_kernels.launch import binding, scratch
from autotune_kernels.launch.arguments import Count, Descriptor, Pointer, fill_slots, leaves
from autotune_kernels.launch.call import KernelCall, compiling_for
from autotune_kernels.tensors import TORCH_DTYPES
from support import store_winners, winner


def compiled(problem, config, gpu, op=GEMM, step=-1):
    kernel = op.call(problem, config, gpu).kernel_calls[step].compile_for(gpu)
    with tempfile.NamedTemporaryFile() as cubin:
        Path(cubin.name).write_bytes(kernel.asm["cubin"])
        dump = [triton.knobs.nvidia.cuobjdump.path, "-sass", "-res-usage", cubin.name]
        sass = subprocess.run(dump, capture_output=True, text=True, check=False).stdout
    return SimpleNamespace(ptx=kernel.asm["ptx"], sass=sass, shared=kernel.metadata.shared, hash=kernel.hash)


def fake_driver(gpu):
    """Return the driver with no parameters expected, since it would read an earlier kernel's from the next launch."""
    library = _load_fake_driver(gpu)
    library.expect(b"")
    return library


@functools.cache
def _load_fake_driver(gpu):
    from triton.backends.nvidia.driver import CudaDriver

    sys.setdlopenflags(os.RTLD_LAZY)  # The fake defines only the functions that get called.
    driver, library = CudaDriver(), ctypes.CDLL("libcuda.so.1")
    driver.get_current_device, driver.get_current_stream = lambda: 0, lambda device: 0
    driver.get_current_target = lambda: GPUTarget("cuda", gpu.capability, 32)
    triton.runtime.driver.set_active(driver)
    library.last_launch.restype = ctypes.c_char_p
    return library


def launches(problem, config, gpu):
    """Return what the fake driver receives from Triton's launch and from a bound one, for two sets of tensors."""
    library = fake_driver(gpu)
    call, harness = GEMM.call(problem, config, gpu), GEMM.harness(replace(problem, actual=None), torch.device("cpu"))
    workspace = scratch.allocate(call.scratch, torch.device("cpu")) if call.scratch else ()
    scratch.workspace_for = lambda *_: SimpleNamespace(addresses=[tensor.data_ptr() for tensor in workspace])
    bound = binding.compiled_launch(call, 0, lambda device: 0)
    sets, seen = (
        [
            (*harness.inputs(), *weights[: 2 * ("alpha" in problem.slots)], harness.output())
            for weights in ((2, 0.5), (0.1, -1))
        ],
        [],
    )
    for tensors in (*sets, sets[0]):
        arguments = fill_slots(call.arguments, (*tensors, *workspace))
        kernel = call.kernel[(call.programs,)](*arguments, **call.constants, **call.options)
        library.expect(bytes(_parameter_sizes(kernel.asm["ptx"])))
        call.kernel[(call.programs,)](*arguments, **call.constants, **call.options)
        from_triton = library.last_launch()
        bound(*tensors)
        seen.append((from_triton, library.last_launch()))
    return seen


def launches_in_turn(calls, gpu):
    """Bind the calls in turn. Return, for each, Triton's launch, the bound one, and whether a binary was looked up."""
    library, seen, memory = fake_driver(gpu), [], torch.zeros(1024, dtype=torch.uint8)
    binding._binaries.clear()
    for call in calls:
        values = dict.fromkeys(range(8), 2)
        for x in leaves(call.arguments):
            if isinstance(x, Pointer | Descriptor):
                offset = 0 if getattr(x, "aligned", True) else 1
                values[x.slot] = memory[64 * (x.slot + 2) :].view(TORCH_DTYPES[x.dtype])[offset:]
        workspace = [values.pop(slot) for slot in (-2, -1) if slot in values]
        values, addresses = tuple(values.values()), [tensor.data_ptr() for tensor in workspace]
        scratch.workspace_for = lambda *_, addresses=addresses: SimpleNamespace(addresses=addresses)
        with mock.patch.object(KernelCall, "compile", autospec=True, side_effect=KernelCall.compile) as look_up:
            bound = binding.compiled_launch(call, 0, lambda device: 0)
        from_triton = _triton_launch(library, call, fill_slots(call.arguments, (*values, *workspace)))
        bound(*values[: 1 + max(getattr(x, "slot", 0) for x in leaves(call.arguments))])
        seen.append((from_triton, library.last_launch(), look_up.called))
    return seen


def _triton_launch(library, call, arguments):
    if any(isinstance(argument, Count) for argument in leaves(call.arguments)):
        kernel = call.compile()  # Given the real counts, Triton would specialise on them.
    else:
        kernel = call.kernel.warmup(*arguments, **call.constants, **call.options, grid=(call.programs,))
    library.expect(bytes(_parameter_sizes(kernel.asm["ptx"])))
    kernel[call.programs, 1, 1](*arguments, *map(call.constants.get, call.kernel.arg_names[len(arguments) :]))
    return library.last_launch()


def box_rows(problems, config, gpu):
    """Return, for each problem, the rows of a box in the first tensor map that a bound launch sends."""
    library, rows = fake_driver(gpu), []
    for problem in problems:
        harness = GEMM.harness(problem, torch.device("cpu"))
        library.expect(bytes([128]))
        binding.compiled_launch(GEMM.call(problem, config, gpu), 0, lambda device: 0)(
            *harness.inputs(), harness.output()
        )
        rows.append(memoryview(bytes.fromhex(library.last_launch().split()[-1].decode())).cast("Q")[8])
    return rows


def problem_launches(op, problems, config, gpu):
    return launches_in_turn([op.call(problem, config, gpu) for problem in problems], gpu)


def sequence_launches(op, problem, config, gpu):
    return launches_in_turn(op.call(problem, config, gpu).kernel_calls, gpu)


def fill_launches(changes, gpu):
    """Launch a small kernel once for each set of changes to its call."""
    return launches_in_turn([_fill_call(**changed) for changed in changes], gpu)


def look_ups_on_devices(devices, most, gpu):
    """Bind one call on each device in turn, with room for `most` binaries. Return whether each was looked up."""
    fake_driver(gpu)
    binding._binaries.clear()
    seen = []
    for device in devices:
        look_up = mock.patch.object(KernelCall, "compile", autospec=True, side_effect=KernelCall.compile)
        with look_up as patched, mock.patch.object(binding, "MAX_BINARIES", most):
            binding.compiled_launch(_fill_call(), device, lambda device: 0)
        seen.append(patched.called)
    return seen


def _fill_call(size=3, step=3, dtype="fp32", aligned=True, inner=2, outer=2, warps=1, specialised=False):
    kernel = specialised_fill if specialised else fill
    arguments = Pointer(0, dtype, aligned), size, (step, tl.constexpr(inner))
    return KernelCall(kernel, 1, arguments, {"OUTER": outer}, warps=warps, stages=1)


@triton.jit(do_not_specialize=["size"])
def fill(x_ptr, size, nested, OUTER: tl.constexpr):
    offsets = tl.arange(0, 128)
    tl.store(x_ptr + offsets * nested[0], offsets * nested[1] + OUTER, offsets < size)


specialised_fill = triton.jit(fill.fn)


def tunable_launches(gpu, stacked):
    """Return what the fake driver receives for a user's kernel, from Triton and from a warm launch of `tunable`."""
    library, seen, memory = fake_driver(gpu), [], torch.zeros(100)
    launch_path._current_index, launch_path.gpu_of = lambda: 0, lambda device: gpu
    launch_path.current_device = lambda: torch.device("cuda", 0)
    heuristics = {
        "nothing": {},
        "a constant": {"EVEN": lambda named: named["n"] % named["BLOCK"] == 0},
        "an argument and an option": {
            "step": lambda named: named["n"] % 5,
            "maxnreg": lambda named: 32 + named["n"] % 3 * 8,
        },
    }[stacked]
    inner, configs = triton.heuristics(heuristics)(scale), [triton.Config({"BLOCK": 32}, num_warps=2)]
    tunable, autotuned = autotune.tunable(configs)(inner), triton.autotune(configs, [])(inner)

    def grid(meta):
        return triton.cdiv(meta["n"], meta["BLOCK"]), 2

    cases = (memory, 64, 0.5), (memory, 96, 0.1), (memory, 80, 2.0), (memory, 1, 2.0), (memory[1:], 65, 3)
    for x, n, factor in (*cases, (memory.half(), 2**31, 1.0)):
        library.expect(b"")
        for _ in range(3):
            ptx = tunable[grid](x, n, factor=factor).asm["ptx"]
        library.expect(bytes(_parameter_sizes(ptx)))
        autotuned[grid](x, n, factor=factor)
        expected = library.last_launch()
        with mock.patch.object(scale, "run", side_effect=AssertionError("the launch was not a warm one")):
            tunable[grid](x, n, factor=factor)
        seen.append((expected, library.last_launch()))
    return seen


def library_launches(gpu, db):
    """Launch a `@triton.autotune` kernel that has a winner for two sizes, and whose pruning adds a constant.

    Return the block and the grid of each warm launch, and whether a binary compiled with no GPU is the one that runs.
    """
    library, seen = fake_driver(gpu), []
    launch_path._current_index, launch_path.gpu_of = lambda: 0, lambda device: gpu
    launch_path.current_device = lambda: torch.device("cuda", 0)

    def add_a_constant(configs, *_, **__):
        return [triton.Config(config.kwargs | {"EVEN": True}) for config in configs]

    def grid(meta):
        return (meta["n"] // meta["BLOCK"],)

    configs = [triton.Config({"BLOCK": block}) for block in (32, 128)]
    kernel = triton.autotune(configs, [], {"early_config_prune": add_a_constant})(triton.jit(shift.fn))
    fingerprint = TunedKernel(kernel).op_for({}).fingerprints["user"]
    for size, config in zip((128, 4096), add_a_constant(configs), strict=True):
        fields = {"key": str(size), "values": {}, "dtypes": "fp32,fp32", "size": size}
        row = {"op": "shift", "bucket": str(size), "problem": fields, "family": "user", "config": config.all_kwargs()}
        store_winners(db, replace(winner(gpu=gpu), **row, fingerprint=fingerprint))
    autotune.dispatch.configure(db=db)
    hook.install()
    library.expect(b"")
    memory = torch.zeros(8192)
    for n in (128, 8192) * 3:
        binary = kernel[grid](memory[:n], memory[:n], n)
    with mock.patch.object(kernel.fn, "run", side_effect=AssertionError("the launch was not a warm one")):
        for n in (128, 8192, 128):
            kernel[lambda meta: seen.append(grid(meta)) or grid(meta)](memory[:n], memory[:n], n)
            seen.append(kernel.cache["torch.float32", "torch.float32"].kwargs["BLOCK"])
    hook.uninstall()
    signature = Signature(TunedKernel(kernel).bind(None, (memory, memory, 8192), {}), memory.device).json
    replay = Replay.of("here:kernel", signature, lambda _: SimpleNamespace(kernel=kernel))
    with compiling_for(gpu):
        return seen, replay.compile(replay.resolve(UserConfig.of(config))).hash == binary.hash


def descriptor_launches(gpu, db):
    """Launch a library's kernel whose hook sets a descriptor's block, at a key where its winner does not compile.

    Return Triton's launch of the runner-up, a warm one, whether a binary compiled with no GPU is the one that ran,
    and how often the hook wrote to the real tensor.
    """
    library, memory = fake_driver(gpu), torch.zeros(64, 16)
    launch_path._current_index, launch_path.gpu_of = lambda: 0, lambda device: gpu
    launch_path.current_device = lambda: torch.device("cuda", 0)

    def set_block(named):
        named["source"].block_shape[0] = named["BLOCK"]
        named["y_ptr"].add_(1)

    configs = [triton.Config({"BLOCK": block}, pre_hook=set_block) for block in (8, 32, 16)]
    kernel = triton.autotune(configs, ["ROWS"])(sum_rows)
    fields = {"key": "any", "values": {"ROWS": 64}, "dtypes": "fp32,fp32", "size": 128}
    row = {"op": "sum_rows", "bucket": "any", "problem": fields, "family": "user", "config": configs[1].all_kwargs()}
    row |= {"finalists": [{"family": "user", "config": configs[2].all_kwargs(), "time_us": 1e3}]}
    fingerprint = TunedKernel(kernel).op_for({}).fingerprints["user"]
    store_winners(db, replace(winner(gpu=gpu), **row, fingerprint=fingerprint))
    autotune.dispatch.configure(db=db)
    unaligned = torch.zeros(17)[1:]

    def arguments():
        return TensorDescriptor.from_tensor(memory, [1, 16]), unaligned, 16

    library.expect(b"")
    hook.install()
    for _ in range(3):
        binary = kernel[1,](*arguments())
    library.expect(bytes(_parameter_sizes(binary.asm["ptx"])))
    with mock.patch.object(sum_rows, "run", side_effect=AssertionError("the launch was not a warm one")):
        kernel[1,](*arguments())
    warm = library.last_launch()
    hook.uninstall()
    triton.autotune(configs[2:], [])(sum_rows)[1,](*arguments())
    signature = Signature(TunedKernel(kernel).bind(None, arguments(), {}), memory.device).json
    replay = Replay.of("here:kernel", signature, lambda _: SimpleNamespace(kernel=kernel))
    with compiling_for(gpu):
        is_same_binary = replay.compile(UserConfig.of(configs[2])).hash == binary.hash
    return library.last_launch(), warm, is_same_binary, int(unaligned[0])


@triton.jit
def sum_rows(source, y_ptr, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK <= ROWS)
    tl.store(y_ptr + tl.arange(0, 16), tl.sum(source.load([0, 0]).reshape(BLOCK, 16), 0))


@triton.jit
def shift(x_ptr, y_ptr, n, BLOCK: tl.constexpr, EVEN: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y_ptr + offsets, tl.load(x_ptr + offsets, offsets < n) + EVEN, offsets < n)


@triton.jit
def scale(x_ptr, n, factor, BLOCK: tl.constexpr, step=1, EVEN: tl.constexpr = False):
    offsets = (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)) * step
    tl.store(x_ptr + offsets, tl.load(x_ptr + offsets, offsets < n) * factor + EVEN, offsets < n)


def _parameter_sizes(ptx):
    signature = ptx[ptx.index(".entry") :].split(")")[0]
    return [128 if "[128]" in line else 8 if "64" in line.split()[1] else 4 for line in signature.splitlines()[1:]]


def for_amd(op, problem, config, gpu):
    """Return the MI300 assembly of a call that was planned for `gpu`. No launch takes this path."""
    call, target = op.call(problem, config, gpu), GPUTarget("hip", "gfx942", 64)
    driver = {"get_current_device": lambda: "gfx942", "get_current_stream": lambda _: 0}
    triton.runtime.driver.set_active(SimpleNamespace(**driver, get_current_target=lambda: target))
    options = {"num_warps": call.warps, "num_stages": call.stages, "grid": (call.programs,), "warmup": True}
    return call.kernel.run(*fill_slots(call.arguments), **call.constants, **options).asm["amdgcn"]
