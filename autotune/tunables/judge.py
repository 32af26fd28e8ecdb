"""Whether a run of a user's kernel left the right values in the copies of its arguments."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autotune.errors import UsageError
from autotune.tunables.copies import Copies, Memory
from autotune.tunables.launcher import Keywords
from autotune.tuning.expectation import Expectation, WrongResultError
from autotune_kernels.tensors import upcast

Reference = Callable[..., Mapping[str, Tensor]]

# Configs may sum in other orders and round at other points, so these are several times the types' rounding steps.
TOLERANCE = {torch.float64: 2**-20, torch.float32: 2**-13, torch.float16: 2**-7, torch.bfloat16: 2**-5}
TF32_TOLERANCE, FP8_TOLERANCE = 2**-7, 2**-2


class Answer(NamedTuple):
    name: str
    actual: Tensor
    expected: Tensor
    written: Tensor | None = None
    """The elements that set the scale. The others may hold anything, as those of `torch.empty` do."""


class Judge:
    def __init__(self, copies: Copies, tolerance: float | None) -> None:
        """With no tolerance given, it follows from the dtypes, and integers must be equal."""
        self._copies, self._tolerance = copies, tolerance
        self._least = max((TOLERANCE.get(each.dtype, 0) for each in copies.memories.values()), default=0)
        self._answers: list[Answer] = []
        self._accounted: list[Memory] | None = None
        """What may change. None where only the answers matter."""

    def allow_tf32(self) -> None:
        self._least = max(self._least, TF32_TOLERANCE)

    def believe_last_run(self) -> None:
        self._accounted = self._copies.changed()
        self._answers = [
            Answer(each.name, each.typed(each.now), each.typed(each.now).clone(), each.changes())
            for each in self._accounted
        ]

    def believe(self, reference: Reference, arguments: Keywords, prepare: Callable[[], None]) -> None:
        """`prepare` brings the copies to the state that a launch finds them in."""
        self._ask(reference, arguments, prepare)
        # Memory that is reused may hold the answer already, and then a config that wrote nothing would pass.
        if idle := [self._copies.memory_of(each.actual) for each in self._answers if not self._fault(each)]:
            self._copies.disturb(idle)
            self._ask(reference, arguments, prepare)

    def fault(self) -> str | None:
        """What is wrong with the last run, if anything."""
        changed = self._copies.changed()
        strays = [] if self._accounted is None else [each for each in changed if each not in self._accounted]
        untouched = [Answer(each.name, each.typed(each.now), each.typed(each.start), each.changes()) for each in strays]
        return next(filter(None, map(self._fault, self._answers + untouched)), None)

    def _ask(self, reference: Reference, arguments: Keywords, prepare: Callable[[], None]) -> None:
        parameters = inspect.signature(reference).parameters
        takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        prepare()
        results = reference(**{name: value for name, value in arguments.items() if takes_all or name in parameters})
        if not isinstance(results, Mapping) or not results:
            raise UsageError(f"reference must return a dict from arguments' names to tensors; got {results!r:.60}")
        self._answers = [_answer(name, arguments.get(name), expected) for name, expected in results.items()]
        self._copies.changed()  # The reference may have worked in place.
        prepare()

    def _fault(self, answer: Answer) -> str | None:
        dtype, tolerance = answer.actual.dtype, self._tolerance
        if tolerance is None:
            tolerance = max(TOLERANCE.get(dtype, FP8_TOLERANCE), self._least) if dtype.is_floating_point else 0
        try:
            Expectation(upcast(answer.expected), tolerance, answer.written).check(answer.actual)
        except WrongResultError as error:
            return f"in {answer.name}, {error}"
        return None


def _answer(name: str, argument: Any, expected: Any) -> Answer:
    actual = argument if isinstance(argument, Tensor) else getattr(argument, "base", None)
    if not isinstance(actual, Tensor):
        raise UsageError(f"reference returned a value for {name!r}, which is not a tensor argument of the kernel")
    if not isinstance(expected, Tensor) or expected.numel() != actual.numel():
        raise UsageError(
            f"reference must return a tensor of shape {list(actual.shape)} for {name!r}; "
            f"got {list(expected.shape) if isinstance(expected, Tensor) else type(expected).__name__}"
        )
    return Answer(name, actual, expected.to(actual, copy=True).reshape(actual.shape))
