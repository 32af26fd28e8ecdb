"""The state that calls share, and the slow path from a problem to a loaded kernel."""

from __future__ import annotations

import collections
import threading
from collections.abc import Callable, Collection, Hashable
from dataclasses import replace
from typing import Any, TypeVar

import torch
import triton

from autotune.base.process import describe
from autotune.base.settings import Settings
from autotune.base.task import Task
from autotune.runtime import recording
from autotune.runtime.modes import Numerics, constant_while_tracing, torch_precision
from autotune.runtime.policy import PREDICTED, TORCH, TUNED, Choice, Explanation, TorchFallback, choose
from autotune.runtime.tune_now import tune_now
from autotune.winners.catalog import Catalog
from autotune_kernels.devices import gpu_of
from autotune_kernels.gpu import Gpu
from autotune_kernels.interfaces import AnyOp, AnySearchable, Config, Problem
from autotune_kernels.launch.binding import Launch, bind

T = TypeVar("T")

MAX_PLANS = 8192
MAX_MISSES = 2**14
"""A size that is exact in a bucket's name, such as attention's length, could otherwise add misses for ever."""


class _Bypass(threading.local):
    active = False
    """Whether this thread is inside a call that has already been left to PyTorch."""

    def run(self, function: Callable[..., T], *args: Any) -> T:
        before, self.active = self.active, True
        try:
            return function(*args)
        finally:
            self.active = before


# Every call reads these without a lock, so they are changed in place and never replaced.
plans: dict[Hashable, Any] = {}
torch_shapes: set[Hashable] = set()
"""The shape keys of calls that always go to PyTorch. Checking one takes half the time of building a plan's key."""
calls = {TUNED: 0, PREDICTED: 0, TORCH: 0}
overridden: dict[str, torch.library.Library] = {}
"""The ATen operators for which `enable()` has put a kernel of ours in PyTorch's dispatcher."""
bypass = _Bypass()

misses: dict[Hashable, Task] = {}
"""A task for each bucket that had no winner. It counts plans, since counting calls would slow each of them down."""

_lock = threading.RLock()  # It is held only to swap the router or to store a plan, never while tuning or compiling.
_configured: dict[str, Any] = {}
_router: Router | None = None
_settings_text = ""


class Router:
    """Everything that is valid for as long as the settings are. Any thread may use it."""

    def __init__(self, settings: Settings) -> None:
        if recording.is_recording():  # A call can be recorded as its problem only if our kernel runs it.
            settings = replace(settings, use="kernels", on_miss="fallback", tunable_on_miss="fallback")
        self.settings, self.catalog = settings, Catalog(settings)
        self._broken: dict[Hashable, set[Config]] = {}
        self._tuned: set[Hashable] = set()
        self._keys = collections.deque[Hashable]()
        """The plans' keys, oldest first. To find its own first key, a dict scans past all that were deleted."""
        self._locks: dict[Hashable, threading.RLock] = {}

    def numerics(self) -> Numerics:
        return Numerics(self.settings.precision, self.settings.invariant, torch_precision() == "tf32")

    def lock_for(self, bucket: Hashable) -> threading.RLock:
        """Return the lock under which a bucket is tuned, so that threads which miss together tune it once."""
        return self._locks.setdefault(bucket, threading.RLock())

    def remember(self, key: Hashable, plan: object, shape_key: Hashable = None) -> None:
        """Keep a plan for later calls, unless the settings have changed while it was made."""
        with _lock:
            if self is not _router:
                return
            if key not in plans:
                self._keys.append(key)
            plans[key] = plan
            if len(self._keys) > MAX_PLANS:  # The oldest plan goes, because tracking use would slow every call.
                plans.pop(self._keys.popleft(), None)
            if shape_key is not None:
                if len(torch_shapes) >= MAX_PLANS:
                    torch_shapes.pop()
                torch_shapes.add(shape_key)

    def choose(self, op: AnyOp, problem: Problem, device: torch.device, fallback: TorchFallback) -> Choice:
        gpu = _gpu_of(device)
        broken = self._broken.get((op, problem.bucket, gpu), ()) if self._broken else ()
        return choose(op, problem, gpu, self.settings, self.catalog, fallback, broken)

    def bind(
        self, op: AnyOp, problem: Problem, device: torch.device, fallback: TorchFallback
    ) -> tuple[Choice, Launch | None]:
        """Choose a config, act on a miss, and load the kernel. A config that fails to load gives way to the next."""
        gpu = _gpu_of(device)
        bucket = op, problem.bucket, gpu
        while True:
            choice = self.choose(op, problem, device, fallback)
            if choice.miss and self.settings.on_miss == "tune" and not capturing(device):
                self._tune_once(op, problem, device)
                choice = self.choose(op, problem, device, fallback)
            if not choice.miss:
                misses.pop(bucket, None)
            elif op.built_in:
                count_miss(op, problem, gpu)
            if choice.miss and self.settings.on_miss == "error":
                raise no_winner(op, problem, self.catalog.find(op, problem, gpu))
            if choice.config is None:
                return choice, None
            try:
                return choice, recording.count_launches(bind(op.call(problem, choice.config, gpu), device), op, problem)
            except Exception as error:
                if not op.built_in and isinstance(error, triton.CompilationError):  # No other config would compile.
                    raise
                self._broken.setdefault(bucket, set()).add(choice.config)
                self.catalog.warn_once("broken", f"{choice.config} does not load, so is not used: {describe(error)}")

    def explain(self, choice: Choice, device: torch.device, on_miss: str | None = None) -> Explanation:
        return choice.explain(on_miss or self.settings.on_miss, capturing(device))

    def always_falls_back(self, op: AnyOp, bucket_prefixes: Collection[str], device: torch.device) -> bool:
        """Return whether PyTorch runs every problem whose bucket starts with one of the prefixes."""
        settings = self.settings
        if settings.precision or settings.invariant or not bucket_prefixes:
            return False
        if settings.use == "torch":
            return True
        if settings.use == "kernels" or settings.on_miss != "fallback":
            return False
        return not self.catalog.any_beats_torch(op, _gpu_of(device), bucket_prefixes)

    def is_provisional(self, choice: Choice, device: torch.device) -> bool:
        """Return whether a later call must choose again, because nothing can be tuned while a graph is captured."""
        return choice.miss and self.settings.on_miss == "tune" and capturing(device)

    def _tune_once(self, op: AnyOp, problem: Problem, device: torch.device) -> None:
        gpu, database = _gpu_of(device), self.settings.db[0]
        bucket = op, problem.bucket, gpu
        with self.lock_for(bucket):
            if bucket not in self._tuned:
                if isinstance(self.catalog.reread(op, problem, gpu), str):  # Another process may have tuned it.
                    if failure := tune_now(op, problem, gpu, device.index, database):
                        self.catalog.warn_once(database, f"could not tune {problem}: {failure}")
                    self.catalog.reread(op, problem, gpu)
                self._tuned.add(bucket)


def _gpu_of(device: torch.device) -> Gpu:
    gpu = gpu_of(device)
    assert gpu is not None, "a plan checks the device before it asks the router"
    return gpu


def run_untuned(function: Callable[..., T], *args: Any) -> T:
    """Run a function whose operators are left to PyTorch. They are not recorded, and are no misses under `enable()`."""
    with recording.paused():
        return bypass.run(function, *args)


def count_miss(op: Any, problem: Problem, gpu: Gpu | None, count: int = 1) -> None:
    bucket = op, problem.bucket, gpu
    if first := misses.get(bucket):
        misses[bucket] = Task(op, first.problem, first.count + count)
    elif len(misses) < MAX_MISSES:
        misses[bucket] = Task(op, problem, count)


def no_winner(op: AnySearchable, problem: Problem, reason: object) -> LookupError:
    remedy = "Run `autotune sweep`" if op.built_in else "Run it once with on_miss='tune'"
    return LookupError(f"on_miss is 'error', and {op.name} has no usable winner for {problem}: {reason}. {remedy}")


def capturing(device: torch.device) -> bool:
    """Return whether the device's current stream is being captured into a CUDA graph."""
    if device.type != "cuda":
        return False
    if device.index == torch._C._cuda_getDevice():  # A plan may ask on every call, and switching takes microseconds.
        return torch._C._cuda_isCurrentStreamCapturing()
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def current_router() -> Router:
    if _router is not None:
        return _router
    with _lock:
        return _router or reconfigure({})


def up_to_date_router() -> Router:
    """A compiled graph keeps its choices, so they are made from what the databases hold now."""
    router = current_router()
    return reconfigure({}) if router.catalog.is_outdated() else router


def reconfigure(changes: dict[str, Any]) -> Router:
    """Replace the router and drop every plan. Calls that are in flight finish with the old ones."""
    global _router, _settings_text
    with _lock:
        _router = Router(Settings.resolve(_configured | changes))
        _settings_text = str(_router.settings)
        _configured.update(changes)
        plans.clear()
        torch_shapes.clear()
        recording.announce(_router.settings)
        return _router


def traced_numerics() -> Numerics:
    """Return the numerics while `torch.compile` traces. It traces again when any setting has changed."""
    numerics = Numerics(*_constant_numerics())
    assert _settings_text  # Reading this makes Dynamo guard on it.
    return numerics


@constant_while_tracing
def _constant_numerics() -> tuple[Any, ...]:
    return tuple(current_router().numerics())
