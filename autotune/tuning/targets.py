"""What a sweep runs on."""

import os
import subprocess
from typing import NamedTuple

import torch

from autotune.errors import UsageError
from autotune_kernels import devices
from autotune_kernels.gpu import INTERPRETER, KNOWN_GPUS, Gpu


class Target(NamedTuple):
    gpu: Gpu
    device: int | None = None
    """The CUDA index. None for the interpreter, and for a card that is not attached."""


def find_targets(query: str | None, *, must_run: bool = True) -> list[Target]:
    """The first card of each attached kind that matches. With no query and no card, the interpreter."""
    cards = [] if devices.INTERPRETING else devices.attached()
    usable = [Target(gpu, cards.index(gpu)) for gpu in _kinds(cards) if gpu.supported]
    if query is None:
        return usable or [Target(INTERPRETER)]
    if matching := [each for each in (*usable, Target(INTERPRETER)) if each.gpu.matches(query)]:
        return matching
    known = [gpu for gpu in KNOWN_GPUS.values() if gpu.matches(query)]
    if known and not must_run:
        return [Target(gpu) for gpu in known]
    found = f"found {', '.join(each.gpu.name for each in usable)}" if usable else why_no_gpu()
    advice = "--dry-run or --compile-only, which need no card" if known else f"one of {', '.join(KNOWN_GPUS)}"
    raise UsageError(
        f"no attached GPU matches --gpu {query}: {found}. Run this on a machine with that card, leave out --gpu to use "
        f"{'what is attached' if usable else 'the CPU interpreter'}, or use {advice}"
        + ("" if known else " with --dry-run or --compile-only")
    )


def why_no_gpu() -> str:
    if devices.INTERPRETING:
        return "TRITON_INTERPRET is set"
    if torch.version.cuda is None:
        return f"torch {torch.__version__} is {'a ROCm' if torch.version.hip else 'a CPU'} build"
    if cards := devices.attached():
        return f"{cards[0].name} is older than the sm80 that the kernels need"
    return "no CUDA device is visible"


def other_processes(target: Target) -> int:
    """How many other processes hold a context on this card. 0 if `nvidia-smi` cannot say."""
    if target.device is None:
        return 0
    card = f"--id=GPU-{torch.cuda.get_device_properties(target.device).uuid}"
    command = ["nvidia-smi", card, "--query-compute-apps=pid", "--format=csv,noheader"]
    try:
        pids = subprocess.run(command, capture_output=True, text=True, timeout=10, check=True).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return 0
    return sum(pid.strip() != str(os.getpid()) for pid in pids)


def _kinds(cards: list[Gpu]) -> list[Gpu]:
    """One for each identity: cards of one kind can differ in their clocks."""
    kinds: dict[tuple[str, int, int], Gpu] = {}
    for gpu in cards:
        kinds.setdefault((gpu.name, gpu.capability, gpu.sms), gpu)
    return list(kinds.values())
