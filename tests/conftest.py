"""With a GPU the tests run compiled kernels on it. Without one they run the same kernels in Triton's interpreter."""

import gc
import os
import signal
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from hypothesis import HealthCheck, settings

os.environ.setdefault("TRITON_INTERPRET", "0" if torch.cuda.is_available() else "1")  # Before Triton is imported.
# The tests' CPU kernels are tiny, so Inductor need not spend a minute on finding and preparing for vector instructions.
os.environ.update(TORCHINDUCTOR_VEC_ISA_OK="0", TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS="0")
os.environ["TRITON_DISABLE_LINE_INFO"] = "1"  # Kernels compile sooner without it.

if worker := os.environ.get("PYTEST_XDIST_WORKER"):
    # A sweep starts a compiler on each core it may use. Several doing so at once would miss the tests' time limits.
    cores, count = sorted(os.sched_getaffinity(0)), int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
    os.sched_setaffinity(0, cores[int(worker.removeprefix("gw")) :: count] or cores)

# A job in the background or under `nohup` ignores these signals, and so would the child processes that tests stop.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # Every full collection would otherwise walk the million objects of the libraries that tests import.


def pytest_unconfigure():
    gc.unfreeze()  # Or Triton's bindings would be reported as leaked.


def pytest_report_header():
    import triton

    return f"torch {torch.__version__}, Triton {triton.__version__}, TRITON_INTERPRET={os.environ['TRITON_INTERPRET']}"


@pytest.fixture(scope="session", autouse=True)
def quicker_interpreter():
    """At every call of a device function, the interpreter searches Triton's modules for built-ins to replace.

    It replaces all of a module's or none, so the first one shows whether there is anything to do.
    """
    from triton.language.core import is_builtin
    from triton.runtime import interpreter

    patch, first_builtins = interpreter._patch_builtin, {}

    def patch_if_needed(owner, *others):
        if not first_builtins.get(owner):
            first_builtins[owner] = next((name for name, value in vars(owner).items() if is_builtin(value)), None)
        if first_builtins[owner] and is_builtin(getattr(owner, first_builtins[owner])):
            patch(owner, *others)

    with mock.patch.object(interpreter, "_patch_builtin", patch_if_needed):
        yield


@pytest.fixture
def db(tmp_path):
    return tmp_path / "tuning.db"


@pytest.fixture
def autotune(monkeypatch, capsys, db):
    """Return a function that runs a command in this process, by default on the test's database."""
    from autotune import cli

    def run(*args, add_db=True):
        database = ["--db", db] if add_db and args[0] not in ("workload", "diff") and "--db" not in args else []
        monkeypatch.setattr(sys, "argv", ["autotune", *map(str, (*args, *database))])
        monkeypatch.setattr(signal, "signal", lambda *_: None)
        with pytest.raises(SystemExit) as exit_:
            cli.main()
        return SimpleNamespace(code=exit_.value.code, **capsys.readouterr()._asdict())

    return run


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Keep the user's database, the published results and other tests' settings away from the test."""
    from autotune import dispatch
    from autotune.winners import published

    monkeypatch.setattr(published, "FOLDER", tmp_path / "published")
    for name in [name for name in os.environ if name.startswith("AUTOTUNE_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    dispatch.configure(db=None, use=None, on_miss=None, precision=None, invariant=None)
    torch.manual_seed(0)
    torch.backends.cuda.matmul.fp32_precision = "ieee"
