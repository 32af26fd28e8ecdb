"""The manual's examples run, and its links lead somewhere.

Commands run for real, but on a scripted H100, and on the first two buckets of any workload.
"""

import contextlib
import os
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import autotune as package
from autotune.base.task import sum_by_bucket
from autotune.cli import sweep_output
from autotune.inject.sitecustomize import RECORD_FOLDER
from autotune.search.options import Options
from autotune.sweep import precompile, targets
from autotune.workloads import presets, request
from autotune.workloads.files import read_workload
from autotune.workloads.recording import write_recording
from support import DEVICE, ROOT, sql
from support.scripted import Machine

PAGES = [ROOT / "README.md", ROOT / "reports/README.md", *sorted(ROOT.glob("docs/*.md"))]
PUBLIC = (ROOT / "tests/public.txt").read_text().splitlines()
OTHER_PROGRAMS = re.compile(r"#|pip |(\w+=\S+ )?ray ")
LISTING = re.compile(r"^dispatch\.(\w+)(\(.*\))(?: *#.*)?$", re.MULTILINE)
PROGRAM = f"import os\nif {RECORD_FOLDER!r} in os.environ: import torch; torch.ones(8, 8) @ torch.ones(8, 8)"
"""It skips the slow import of torch unless it is being recorded, since `run` has tests of its own."""


def blocks(*languages):
    found = [(page, re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)) for page in PAGES]
    return [(page, text) for page, page_blocks in found for language, text in page_blocks if language in languages]


def for_every_block(*languages):
    return pytest.mark.parametrize("text", [pytest.param(text, id=page.stem) for page, text in blocks(*languages)])


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    package.disable()


@for_every_block("python")
def test_python(text, tmp_path):
    if "import " not in text:  # A list of signatures.
        listed = LISTING.findall(text)
        assert len(listed) == len(text.splitlines())
        for name, parameters in listed:
            assert f"autotune.dispatch.{name}{parameters}".replace('"', "'") in PUBLIC
        return
    (script := tmp_path / "example.py").write_text(text.replace('"cuda"', repr(str(DEVICE))))
    runpy.run_path(str(script))
    for trace in tmp_path.glob("trace*"):
        assert read_workload(trace, lambda _: None)


@for_every_block("csv", "json")
def test_workload_files(text, tmp_path):
    (tmp_path / "work").write_text(text)
    assert read_workload(tmp_path / "work", lambda _: None)


@for_every_block("sql")
def test_queries(text, db):
    shutil.copy(ROOT / "tests/database/released/database-2.db", db)
    sql(
        db,
        "UPDATE trials SET op = 'rmsnorm', status = 'crashed', time_us = NULL WHERE id = (SELECT max(id) FROM trials)",
    )
    before = sql(db, "SELECT count(*) FROM trials")
    assert sql(db, text) or sql(db, "SELECT count(*) FROM trials") < before


@pytest.fixture
def shell(autotune, db, tmp_path, monkeypatch):
    """Return a function that runs a line of the manual, in a folder with the files that it mentions."""
    machine, few = Machine(), presets.default_workload()[:2]
    monkeypatch.setattr(targets, "attached_targets", lambda: machine.targets("h100"))
    monkeypatch.setattr(request, "sum_by_bucket", lambda tasks: sum_by_bucket(tasks)[:2])
    monkeypatch.setattr(precompile, "HERE", machine.host)
    monkeypatch.setattr(sweep_output, "other_processes", lambda _: 0)
    monkeypatch.setattr(Options, "max_trials", lambda *_: 2)
    monkeypatch.setattr("autotune.deploy.doctor.other_processes", lambda _: 0)
    cluster = SimpleNamespace(cluster_targets=lambda *_: contextlib.nullcontext(machine.targets("a100")))
    monkeypatch.setitem(sys.modules, "autotune.sweep.ray.discovery", cluster)
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "0")

    for name in ("work.json", "work-0.json", "trace.json.gz", "shapes.csv"):
        write_recording(tmp_path / name, few)
    for name in ("job-0.db", "job-1.db", db.name):
        autotune("sweep", "work.json", "--db", name)
    for name in ("winners.jsonl", "old.jsonl"):
        autotune("export", "-o", name)
    (tmp_path / "examples").mkdir()
    for name in ("serve.py", "train.py", "examples/bert.py"):
        (tmp_path / name).write_text(PROGRAM)
    (tmp_path / "my-model").mkdir()
    sizes = '"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 4'
    (tmp_path / "my-model/config.json").write_text(f'{{"model_type": "llama", "vocab_size": 100, {sizes}}}')
    shutil.copytree(ROOT / "benchmarks", "benchmarks")
    for published in ROOT.glob("reports/*/winners.jsonl"):
        (folder := Path("reports", published.parent.name)).mkdir(parents=True)
        header, gpu, *winners = published.read_text().splitlines(keepends=True)
        (folder / published.name).write_text(re.sub(r', "digest": "\S+"', "", header) + gpu + "".join(winners[:2]))

    def run(line):
        words = shlex.split(os.path.expandvars(line), comments=True)
        words = [str(expanded) for word in words for expanded in (sorted(Path().glob(word)) if "*" in word else [word])]
        with monkeypatch.context() as patch:
            patch.setenv("AUTOTUNE_DB", str(db))
            while "=" in words[0]:
                patch.setenv(*words.pop(0).split("="))
            if words[0] == "python":  # A benchmark or an example, which needs a GPU.
                flags = re.findall(r'"--(?:no-)?([\w-]+)"', Path(words[1]).read_text())
                assert set(re.findall(r"--(?:no-)?([\w-]+)", " ".join(words))) <= set(flags)
            else:
                result = autotune(*[sys.executable if word == "python" else word for word in words[1:]], add_db=False)
                assert (words[0], result.code) == ("autotune", 0), f"{line}\n{result.err}"

    return run


@pytest.mark.parametrize("page", dict(blocks("sh")), ids=lambda page: f"{page.parent.name}-{page.stem}")
def test_commands(page, shell):
    lines = [line for block_page, text in blocks("sh") if block_page == page for line in text.splitlines()]
    for line in (line for line in lines if not OTHER_PROGRAMS.match(line)):
        shell(line)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, *ROOT.glob("reports/h*/**/README.md")], ids=lambda page: page.stem)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", re.sub("`.*?`", "", prose(page))):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
