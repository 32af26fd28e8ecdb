"""The result of a trial. A Ray actor imports this module, so it must not import torch."""

import re
from typing import NamedTuple

from autotune.base.process import describe
from tuning_db import Status

_MACHINE_FAULTS = re.compile(
    "|".join(
        [
            # A signal from outside: a scheduler pre-empts the job, or the kernel is short of memory.
            r"was killed: (?!Aborted|Segmentation fault|Bus error|Illegal instruction|Floating point|Trace)",
            r"`ptxas` failed with error code -(1|2|3|9|10|12|15|24)\b",
            r"died with <Signals\.SIG(HUP|INT|QUIT|KILL|USR1|USR2|TERM|XCPU)",  # The C compiler, for a launcher.
            # Memory or disk space that other processes may have taken.
            r"out of memory|MemoryError|STATUS_ALLOC_FAILED|Cannot allocate memory|bad_alloc",
            r"No space left on device|Disk quota exceeded",
            # Failing hardware.
            r"uncorrectable (ECC|NVLink) error",
        ]
    )
)


class TrialResult(NamedTuple):
    status: Status
    time_us: float | None = None
    reason: str | None = None
    speedup: float | None = None
    """The config's speedup over PyTorch, if a call could run that instead. It is not stored."""

    @property
    def inconclusive(self) -> bool:
        """Whether the trial failed for a reason that says nothing about its config.

        The reason's text decides, because Triton, CUDA and cuBLAS give most of these failures no exception class.
        """
        return bool(self.reason and _MACHINE_FAULTS.search(self.reason))


def compile_failure(error: Exception) -> TrialResult:
    """Return the result of a config whose compile raised this error. Raise it again if the machine was at fault."""
    result = TrialResult(Status.COMPILE_ERROR, reason=describe(error))
    if result.inconclusive:
        raise error
    return result
