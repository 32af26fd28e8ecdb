"""The default sampler: Bayesian optimisation that starts from what is already known.

The prior predicts each config's time. A Gaussian process learns the prior's error near the configs that the study has
tried, and the sampler proposes the untried config whose optimistic estimate is lowest.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from optuna import Study
from optuna.distributions import BaseDistribution
from optuna.samplers import BaseSampler
from optuna.trial import FrozenTrial
from sklearn.gaussian_process.kernels import RBF

from autotune.search.space import Floats, Space
from autotune.search.surrogate import Prior

# Standard deviations of log(time) around the prior.
LEARNED_SIGMA = 0.08
MODEL_SIGMA = 0.15
NO_MODEL_SIGMA = 0.4
NOISE = 0.02

OPTIMISM = 1.0
"""An untried config's estimate is lowered by this many standard deviations."""
LENGTH_SCALE = 2.0
"""The prior's error stays similar over this many doublings of a knob."""
TREND_WEIGHT = 16.0
"""The weight of errors that grow steadily with a knob, relative to local ones."""
NEW_FAMILY_AFTER = 6
"""After this many trials, a family with no measurements gets a trial, whatever the cost model predicts for it."""


class GuidedSampler(BaseSampler):
    def __init__(self, space: Space, prior: Callable[[], Prior]) -> None:
        self._space, self._prior = space, prior
        names = np.unique(space.families)
        self._points = np.hstack([space.points, space.families[:, None] == names])
        knobs, far = space.points.shape[1], 1e4
        nearby = RBF([LENGTH_SCALE] * knobs + [1.0] * len(names))
        same_family = RBF([far] * knobs + [1 / far] * len(names))
        trend = RBF([4 * LENGTH_SCALE] * knobs + [far] * len(names))
        self._kernel = nearby + 0.5 * same_family + TREND_WEIGHT * trend

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        return self._space.distributions

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        space, prior = self._space, self._prior()
        others = [other for other in study.get_trials(deepcopy=False) if other.number != trial.number]
        tried = np.array([space.index(other.params) for other in others], dtype=int)
        log_times = np.array([math.nan if other.value is None else math.log(other.value) for other in others])

        eligible = np.ones(len(space), dtype=bool)
        eligible[tried] = False
        unmeasured = ~np.isin(space.families, [*prior.learned, *space.families[tried]])
        if len(tried) >= NEW_FAMILY_AFTER and unmeasured.any():
            eligible = unmeasured
        score = self._lower_bounds(prior, tried, log_times) if others else prior.log_time
        return space.params(space.configs[np.where(eligible, score, np.inf).argmin()])

    def sample_independent(
        self, study: Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        raise ValueError(f"{param_name!r} is not a knob of this space")

    def _lower_bounds(self, prior: Prior, tried: Any, log_times: Floats) -> Floats:
        """Return a lower confidence bound for each config. A running trial's time is NaN, and a failed one's is inf."""
        sigma = np.where(np.isin(self._space.families, list(prior.learned)), LEARNED_SIGMA, MODEL_SIGMA)
        if np.ptp(prior.log_time) == 0:
            sigma = np.full_like(sigma, NO_MODEL_SIGMA)
        errors = log_times - prior.log_time[tried]
        timed, done = np.isfinite(errors), ~np.isnan(errors)
        # An error that all configs share says nothing of their order. A failure counts as a very slow trial.
        errors -= np.median(errors[timed]) if timed.any() else 0
        # If the prior fits this GPU or problem badly, the trials soon show that, and the search widens.
        sigma *= max(1, np.sqrt(np.mean((errors / sigma[tried])[timed] ** 2))) if timed.any() else 1
        errors = np.minimum(errors, 4 * sigma[tried])

        # This is the process's posterior. scikit-learn's regressor would spend most of its time on checks.
        covariance = self._kernel(self._points, self._points[tried])
        among_tried = covariance[tried] + np.diag((NOISE / sigma[tried]) ** 2)
        mean = covariance[:, done] @ np.linalg.solve(among_tried[np.ix_(done, done)], errors[done])
        # The variance does not depend on the values, so running trials count too, and a batch spreads out.
        explained = (covariance * np.linalg.solve(among_tried, covariance.T).T).sum(axis=1)
        deviation = np.sqrt(np.maximum(self._kernel.diag(self._points) - explained, 0))
        return np.asarray(prior.log_time + mean - OPTIMISM * sigma * deviation)
