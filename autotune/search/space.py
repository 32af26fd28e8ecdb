"""A bucket's configs, in the terms of Optuna and of geometry."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from optuna.distributions import BaseDistribution, CategoricalDistribution

from autotune_kernels.interfaces import Config

Floats = NDArray[np.float64]


class Space:
    """The legal configs are a small part of their knobs' product, so they are listed, not bounded."""

    def __init__(self, configs: Sequence[Config]) -> None:
        self.configs = list(configs)
        self.families = np.array([config.family for config in configs])
        self._knobs = list(dict.fromkeys(knob for config in configs for knob in config.knobs))
        params = [self.params(config) for config in configs]
        self._places = {name: _places([each[name] for each in params]) for name in ("family", *self._knobs)}
        self.distributions: dict[str, BaseDistribution] = {
            name: CategoricalDistribution(list(places)) for name, places in self._places.items()
        }
        self.points: Floats = np.array([self._point(each) for each in params])
        """A row for each config: its knobs in octaves."""
        self._indices = {self._key(each): index for index, each in enumerate(params)}

    def __len__(self) -> int:
        return len(self.configs)

    def params(self, config: Config) -> dict[str, Any]:
        return {"family": config.family} | dict.fromkeys(self._knobs, 0) | config.knobs

    def index(self, params: Mapping[str, Any]) -> int:
        return self._indices[self._key(params)]

    def nearest(self, params: Mapping[str, Any], among: NDArray[np.bool_]) -> int:
        """The closest of the marked configs, in the same family if it has any."""
        distance = np.abs(self.points - self._point(params)).sum(axis=1) + 1e3 * (self.families != params["family"])
        return int(np.where(among, distance, np.inf).argmin())

    def _key(self, params: Mapping[str, Any]) -> tuple[Any, ...]:
        return tuple(params[name] for name in self.distributions)

    def _point(self, params: Mapping[str, Any]) -> list[float]:
        return [self._places[knob][params[knob]] for knob in self._knobs]


def _places(values: Sequence[Any]) -> dict[Any, float]:
    """A knob's values in order, each with its octave. Those that are not sizes are set well apart."""
    if all(type(value) is int and value >= 0 for value in values):
        return {value: math.log2(max(value, 0.5)) for value in sorted(set(values))}
    return {value: 3.0 * index for index, value in enumerate(sorted(set(values), key=str))}
