"""The interface of an op. The tuner, the dispatcher and the report know nothing else about one."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, Protocol, Self, TypeVar

from autotune_kernels.gpu import Gpu
from autotune_kernels.launch.call import AnyCall
from autotune_kernels.sizes import SizeRange

if TYPE_CHECKING:
    from torch import Tensor, device

    Outputs = Tensor | tuple[Tensor, ...]


class Problem(Protocol):
    """A problem is one call's sizes and types, without its data. It is immutable and hashable."""

    def __hash__(self) -> int: ...

    @property
    def bucket(self) -> str:
        """The name that all problems with the same winner share. Users' databases store it, so it must not change."""

    @property
    def fields(self) -> dict[str, Any]:
        """The problem as a JSON object, which `Op.problem` reads back."""

    @property
    def dynamic_sizes(self) -> dict[str, int]:
        """The sizes that vary within the bucket, by name."""

    @property
    def footprint(self) -> int:
        """The bytes of device memory that tuning the problem needs."""

    def size_range(self, dimension: str) -> SizeRange:
        """Return the values that one of the dynamic sizes takes within the bucket."""

    def resized(self, dimension: str, size: int) -> Self:
        """Return the problem with one of its dynamic sizes set to `size`, or as close to it as its shape allows."""


class Config(Protocol):
    """A config is one point of a family's search space. It is immutable and hashable."""

    @property
    def family(self) -> str: ...

    @property
    def knobs(self) -> dict[str, Any]: ...


P = TypeVar("P", bound=Problem)
C = TypeVar("C", bound=Config)


@dataclass(frozen=True)
class Family(Generic[P, C]):
    """A family is one kernel design for an op, with its search space and its cost model."""

    name: str
    fits: Callable[[P, C, Gpu], bool]
    """Returns whether the config is in the family's space, and legal for this problem on this GPU."""
    space: Callable[[P, Gpu], list[C]]
    """Returns the configs that fit and have a chance of winning."""
    call: Callable[[P, C, Gpu], AnyCall]
    fingerprint: str = "1"
    """The version of the code that the GPU runs. Changing it makes every stored winner of the family stale."""
    cost: Callable[[P, C, Gpu], float] = lambda *_: 1.0
    """Estimates a config's time in microseconds. Without a cost model, all configs look alike at first."""
    features: Callable[[P, C, Gpu], list[float]] = lambda *_: []
    """Returns the numbers for `Searchable.features`. Every family of an op must return the same ones, in one order."""


@dataclass(frozen=True)
class PlotPoint:
    """The position of a problem in a report's plots."""

    series: str
    """The bucket's name without its size. The buckets of one series, such as one layer's, share a row or a line."""
    size: int
    """The position on the size axis, in the unit `Op.size_unit`: the top of the bucket's range."""
    traffic: int
    """The fewest bytes that any kernel must move."""
    category: str
    """What limits the speed. On the roofline it is the kind of arithmetic, and otherwise the memory access pattern."""
    flops: int | None = None
    """A problem that has a FLOP count is drawn on the roofline. One that has none is drawn on the bandwidth plot."""


def bucket_without(bucket: str, *sizes: str) -> str:
    """Return a bucket's name without the named sizes: `m=13..16 n=64 fp16` without `m` is `n=64 fp16`."""
    return " ".join(word for word in bucket.split() if word.partition("=")[0] not in sizes)


class Harness(Protocol):
    """A harness supplies the tensors and the PyTorch calls with which one problem's configs are checked and timed."""

    @property
    def tolerance(self) -> float:
        """An output element may be off by this share of its own magnitude plus the output's RMS."""

    @property
    def has_torch_op(self) -> bool:
        """Whether PyTorch has this op. If it does not, the baseline only serves as a steady reference for timing."""

    def inputs(self) -> tuple[Any, ...]:
        """Return new random inputs. They are tensors, and perhaps Python numbers."""

    def output(self) -> Outputs:
        """Return an uninitialised output, or a tuple of them."""

    def reference(self, *inputs: Any) -> Outputs:
        """Return the correct output. A floating-point one is computed in a wider type."""

    def baseline(self, *inputs: Any, out: Any = None) -> Outputs:
        """Run what PyTorch would run for this problem."""


class Searchable(ABC, Generic[P, C]):
    """The interface of anything that has trials and winners. A search and the database need to know no more."""

    name: str
    built_in = True
    """False for a user's kernel, whose code the commands never see and which has no counterpart in PyTorch."""

    @property
    @abstractmethod
    def fingerprints(self) -> Mapping[str, str]:
        """The fingerprint of each family, by the family's name."""

    @abstractmethod
    def problem(self, fields: Mapping[str, Any]) -> P:
        """Read a stored problem. Raises ValueError if the fields do not describe one."""

    @abstractmethod
    def config(self, family: str, knobs: Mapping[str, Any]) -> C:
        """Read a stored config. Raises ValueError if the knobs do not describe one."""

    @abstractmethod
    def fits(self, problem: P, config: C, gpu: Gpu) -> bool: ...

    def cost(self, problem: P, config: C, gpu: Gpu) -> float:
        """Estimate a config's time in microseconds. Without a cost model, all configs look alike at first."""
        return 1.0

    def features(self, problem: P, config: C, gpu: Gpu) -> list[float]:
        """Return numbers that predict a config's speed across problems and GPUs.

        Without any, a search learns only from its own trials.
        """
        return []


class Op(Searchable[P, C]):
    """An op can be tuned from a problem alone. Its kernels take the op's inputs, followed by its outputs."""

    families: Mapping[str, Family[P, C]]
    size_unit = "elements"
    """What `PlotPoint.size` counts. It labels the size axis of a report's plots."""
    job_type: Any = None
    bench_type: Any = None
    """An op that has no harness, since its configs are checked against each other, replaces these parts of a sweep."""

    @property
    def label(self) -> str:
        """The plural noun that a report groups this op's results under. Several ops may share one."""
        return f"{self.name} calls"

    @functools.cached_property
    def fingerprints(self) -> Mapping[str, str]:
        return {name: family.fingerprint for name, family in self.families.items()}

    @abstractmethod
    def harness(self, problem: P, device: device) -> Harness: ...

    def unsupported_reason(self, problem: P, gpu: Gpu) -> str | None:
        """Return why no family can run this problem on this GPU, or None if one can."""
        return None

    def default_trials(self, problem: P, gpu: Gpu) -> int | None:
        """Return the number of trials for the problem's bucket, if it needs more or fewer than most do."""
        return None

    def bytes_read(self, problem: P) -> int | None:
        """Return the bytes that a call touches, if it skips much of its inputs, as with the experts that go unused."""
        return None

    def plot_point(self, problem: P) -> PlotPoint | None:
        """Return where a report plots the problem, or None to leave it out of the plots that have a size axis."""
        return None

    def representative(self, calls: Mapping[P, int]) -> P:
        """Return the problem to tune a bucket at, given its problems' calls: the most called, and then the largest."""
        return max(calls, key=lambda problem: (calls[problem], problem.footprint))

    def listed(self, problem: P) -> Sequence[C]:
        """Return the configs that a sweep tries first, in this order, on top of the trials of its search."""
        return ()

    def is_settled_by(self, winners_problem: Mapping[str, Any]) -> bool:
        """Return whether a sweep has nothing to add to a current winner, which was stored with this problem."""
        return True

    def to_invariant(self, problem: P) -> P:
        """Return the problem to tune for `invariant` mode. It is the same one if that mode needs no other winner."""
        return problem

    def warmup_variants(self, problem: P) -> Iterable[P]:
        """Return problems that between them need every binary that a call in this problem's bucket can need.

        By default these cover the sizes that a kernel may be specialised on: 1, multiples of 16, and past 32 bits.
        """
        variants = [problem]
        for name in problem.dynamic_sizes:
            low, high = problem.size_range(name)
            sizes = {size for size in (low, high - 8, high - 1, high) if size >= low}
            variants += [variant.resized(name, size) for variant in variants for size in sizes]
        return variants

    def cost(self, problem: P, config: C, gpu: Gpu) -> float:
        return self.families[config.family].cost(problem, config, gpu)

    def features(self, problem: P, config: C, gpu: Gpu) -> list[float]:
        return self.families[config.family].features(problem, config, gpu)

    def least_cost(self, problem: P, gpu: Gpu) -> float:
        """Estimate the best config's microseconds. A sweep asks this of every bucket, so a quick override pays."""
        return min((self.cost(problem, config, gpu) for config in self.space(problem, gpu)), default=0.0)

    def space(self, problem: P, gpu: Gpu) -> list[C]:
        return [config for family in self.families.values() for config in family.space(problem, gpu)]

    def ranked_by_cost(self, problem: P, gpu: Gpu) -> list[C]:
        """Return the search space, with the configs that the cost model expects to be fastest first."""
        return sorted(self.space(problem, gpu), key=lambda config: self.cost(problem, config, gpu))

    def fits(self, problem: P, config: C, gpu: Gpu) -> bool:
        return config.family in self.families and self.families[config.family].fits(problem, config, gpu)

    def call(self, problem: P, config: C, gpu: Gpu) -> AnyCall:
        return self.families[config.family].call(problem, config, gpu)

    def binary_key(self, problem: P, config: C, gpu: Gpu) -> Hashable:
        """Return a key that is equal for the calls that share their binaries."""
        return self.call(problem, config, gpu).variant

    def compile(self, problem: P, config: C, gpu: Gpu) -> None:
        """Fill Triton's cache with the call's binaries. The GPU need not be attached."""
        self.call(problem, config, gpu).compile_for(gpu)


AnySearchable = Searchable[Any, Any]
AnyOp = Op[Any, Any]
