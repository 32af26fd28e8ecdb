"""The tuning loop's rules, with made-up results."""

from dataclasses import replace

import pytest

from autotune.measure.trial_result import TrialResult
from autotune.search.loop import PERSISTENCE, RANDOM_START, TuningLoop
from autotune.search.options import DEFAULT_TRIALS, Options, Sampler
from autotune.search.surrogate import Surrogate
from autotune_kernels.gemm.op import GEMM
from autotune_kernels.gpu import KNOWN_GPUS
from support import SMALL, problem
from tuning_db import Status

H100 = KNOWN_GPUS["h100"]
PROBLEM = problem(256, 4096, 4096, "bf16", "NT")
SPACE = GEMM.space(PROBLEM, H100)[::5]
WORKS, WRONG = TrialResult(Status.OK, 10.0), TrialResult(Status.WRONG, reason="3 elements differ")


def loop_over(configs, search=True):
    return TuningLoop.for_user_kernel(GEMM, PROBLEM, H100, configs, search=search)


def finish(loop, result=WORKS):
    tried = []
    while loop.remaining:
        for config in loop.ask(4):
            loop.tell(config, result)
            tried.append(config)
    return tried


@pytest.mark.parametrize(("count", "search"), [(DEFAULT_TRIALS, True), (DEFAULT_TRIALS + 9, False)])
def test_a_list_of_configs_is_tried_whole_and_in_order(count, search):
    assert finish(loop_over(SPACE[:count], search)) == SPACE[:count]


@pytest.mark.parametrize(("result", "trials"), [(WORKS, DEFAULT_TRIALS), (WRONG, PERSISTENCE * DEFAULT_TRIALS)])
def test_a_large_space_is_sampled_and_searched_and_for_longer_while_nothing_works(result, trials):
    loop = loop_over(SPACE)
    tried = finish(loop, result)
    assert tried[:RANDOM_START] == loop.first_configs != SPACE[:RANDOM_START]
    assert len(tried) == len(set(tried)) == trials


@pytest.mark.parametrize(
    ("trials", "speedups", "expected"),
    [
        (None, [0.9] * 99, DEFAULT_TRIALS),
        (None, [0.9] * 17 + [1.1] + [0.9] * 99, 20),
        (None, [0.98] + [0.9] * 99, 12),
        (None, [None] * 99, 12),
        (12, [0.9] * 99, 12),
    ],
    ids=["always behind", "catches up", "level", "no PyTorch op", "the user's limit"],
)
def test_a_short_default_search_goes_on_while_it_is_behind_pytorch(trials, speedups, expected):
    options = Options(Sampler.RANDOM, trials)
    loop = TuningLoop(PROBLEM, H100, lambda: SPACE, lambda: Surrogate(GEMM), options, default_trials=12)
    while loop.remaining:
        for config in loop.ask(4):
            loop.tell(config, WORKS._replace(speedup=speedups[len(loop.results)]))
    assert len(loop.results) == expected


def test_a_result_can_be_told_unasked_and_overturned_in_mid_search():
    loop = loop_over(SPACE)
    for config in loop.first_configs:
        loop.tell(config, WORKS)
    fastest, running = loop.ask(2)
    loop.tell(fastest, TrialResult(Status.OK, 1.0))
    assert loop.finalists()[0] == fastest
    loop.tell(fastest, WRONG)
    [third] = loop.ask()
    loop.tell(running, WORKS)
    loop.tell(third, WORKS)
    assert not {fastest, running, third, *loop.first_configs} & set(finish(loop))
    assert fastest not in loop.finalists()
    assert len(loop.results) == DEFAULT_TRIALS


def test_finalists_include_the_incumbent_and_a_close_family():
    pointers = [replace(SMALL, group_m=index) for index in range(7)]
    close, far = replace(SMALL, family="close"), replace(SMALL, family="far")
    times = {config: 10 + index / 10 for index, config in enumerate(pointers)} | {close: 10.9, far: 20}
    loop = loop_over(list(times))
    loop.incumbent = pointers[6]
    for config, time_us in times.items():
        loop.tell(config, TrialResult(Status.OK, time_us))
    assert loop.finalists() == [*pointers[:4], pointers[6], close]


@pytest.mark.parametrize(("trials", "finalists"), [(12, 4), (249, 4), (250, 5), (1000, 20)])
def test_a_long_search_has_more_finalists_so_that_lucky_trials_cannot_take_every_place(trials, finalists):
    configs = [replace(SMALL, group_m=index) for index in range(trials)]
    loop = loop_over(configs)
    for index, config in enumerate(configs):
        loop.tell(config, TrialResult(Status.OK, 10 + index))
    assert loop.finalists() == configs[:finalists]


def test_a_wrong_result_explains_a_failure_better_than_a_compile_error():
    loop, too_large = loop_over(SPACE[:3]), TrialResult(Status.COMPILE_ERROR, reason="out of shared memory")
    failures = [loop.failure()]
    for config, result in zip(loop.ask(3), (too_large, WRONG, WORKS), strict=True):
        loop.tell(config, result)
        failures.append(loop.failure())
    assert failures == [None, too_large, WRONG, None]
