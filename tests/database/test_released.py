"""A file of each format version that was ever written. These never change: a new version adds a new file."""

import contextlib
import json
import shutil
import sqlite3
from pathlib import Path

import pytest

from autotune.workloads import recording
from autotune.workloads.files import read_workload
from autotune_kernels.ops import OPS
from tuning_db import Store, exports, open_any, schema

RELEASED = Path(__file__).with_name("released")


def tables(path):
    with contextlib.closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as connection:
        connection.row_factory = sqlite3.Row
        names = [name for (name,) in connection.execute("SELECT name FROM sqlite_schema WHERE type = 'table'")]
        return {name: [dict(row) for row in connection.execute(f"SELECT * FROM {name}")] for name in names}


@pytest.mark.parametrize("version", range(1, len(schema.MIGRATIONS) + 1))
def test_a_database_is_read_as_it_is_and_migrates_with_every_value(db, version):
    original = RELEASED / f"database-{version}.db"
    shutil.copy(original, db)
    stored = tables(original)
    with open_any(db) as store:
        winners, trials = store.winners(), [*store.trials()]
    assert db.read_bytes() == original.read_bytes()
    assert [each.time_us for each in trials] == [row["time_us"] for row in stored["trials"]] != []
    assert {each.bucket: each.config for each in winners} == {
        row["bucket"]: json.loads(row["config"]) for row in stored["winners"]
    }
    built_in = [each for each in winners if each.op in OPS]
    assert [OPS[each.op].problem(each.problem).bucket for each in built_in] == [each.bucket for each in built_in] != []

    with Store(db, writable=True) as store:
        assert store.winners() == winners
    migrated = tables(db)
    for name, rows in stored.items():
        assert all(old.items() <= new.items() for old, new in zip(rows, migrated[name], strict=True))


@pytest.mark.parametrize("version", range(1, exports.VERSION + 1))
def test_an_export_opens_whole(version):
    path = RELEASED / f"export-{version}.jsonl"
    _, card, *lines = map(json.loads, path.read_text().splitlines())
    with open_any(path) as store:
        winners = {each.bucket: vars(each) | each.gpu._asdict() | {"gpu": each.gpu.name} for each in store.winners()}
        assert [*store.ceilings().values()] == [card["ceilings"]]
    assert len(winners) == len(lines) > 0
    assert all(line.items() <= winners[line["bucket"]].items() for line in lines)


@pytest.mark.parametrize("version", range(1, recording.VERSION + 1))
def test_a_workload_opens_whole(version):
    path = RELEASED / f"workload-{version}.json"
    calls = json.loads(path.read_text())["calls"]
    read = [recording.call_of(task) for task in read_workload(path, pytest.fail)]
    assert all(old.items() <= new.items() for old, new in zip(calls, json.loads(json.dumps(read)), strict=True))
    assert calls
