"""What the tests of `autotune.enable()` share. Importing `original_tables` applies it to every test of a file."""

import pytest
import torch

import autotune
from autotune import dispatch
from autotune.runtime.aten.operators import OPERATORS
from autotune.workloads import memory_bound
from support import GPU, store_winners, winner


def dispatch_tables():
    return {name: torch._C._dispatch_dump_table(f"aten::{name}") for name in ("linear", *OPERATORS)}


@pytest.fixture(autouse=True)
def original_tables(isolated):
    before = dispatch_tables()
    yield before
    autotune.disable()
    assert dispatch_tables() == before


def overridden_operators(before):
    return {name for name, table in dispatch_tables().items() if table != before[name]}


def configure_with(db, *winners):
    store_winners(db, *winners)
    dispatch.configure(db=db)


def broadcast_mul_winner(**changes):
    task = memory_bound.pointwise("mul", "dense row", 64, 64, "fp16")
    return winner(task.problem, task.op.ranked_by_cost(task.problem, GPU)[0], tuned=task.op, **changes)
