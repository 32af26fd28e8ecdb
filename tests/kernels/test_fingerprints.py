"""A built-in kernel declares its fingerprint, which must change when the code that the GPU runs does.

`pins/` has a file for each release of Triton, with a digest of each pinned call's PTX and launch options. To update the
file of the installed Triton, or to add one: `UPDATE_PINS=1 pytest tests/kernels/test_fingerprints.py`.
"""

import contextlib
import json
import os
import re
from pathlib import Path

import pytest
import triton

from autotune.base.process import Process
from autotune_kernels.gemm import pointer
from autotune_kernels.ops import OPS
from support import pinned

PINS = Path(__file__).with_name("pins") / f"triton-{triton.__version__.partition('+')[0]}.json"
UPDATE = "run `UPDATE_PINS=1 pytest tests/kernels/test_fingerprints.py` under each Triton in tests/kernels/pins"


@pytest.fixture(scope="module")
def in_compiler(tmp_path_factory):
    """Calls a function in a process that compiles. Its cache is private, since the binaries in it are left empty."""
    environment = {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    environment["TRITON_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
    with contextlib.closing(Process(environment)) as process:

        def call(function, *args):
            process.send(function, *args)
            return process.receive()

        yield call


def undeclared_changes(stored, current):
    return [
        name
        for name, (fingerprint, digest) in current.items()
        if name in stored and stored[name][0] == fingerprint and stored[name][1] != digest
    ]


def test_a_kernel_whose_code_changed_has_a_new_fingerprint(request):
    updating = os.environ.get("UPDATE_PINS") == "1"
    if not (PINS.exists() or updating):
        pytest.skip(f"no PTX is pinned for Triton {triton.__version__}")
    stored = json.loads(PINS.read_text()) if PINS.exists() else {}
    current = request.getfixturevalue("in_compiler")(pinned.current_pins)
    assert not (changed := undeclared_changes(stored, current)), (
        f"The PTX or the launch options of {changed} changed, so stored winners no longer describe them. Give each a "
        f"new fingerprint, in its Family or in pointwise/functions.py, then {UPDATE}. If you edited only the calls in "
        "tests/support/pinned.py, delete their lines from the pins in place of changing a fingerprint."
    )
    if updating:
        lines = ",\n".join(f"  {json.dumps(name)}: {json.dumps(pin)}" for name, pin in current.items())
        PINS.write_text(f"{{\n{lines}\n}}\n")
    else:
        assert current == stored, f"The pins are out of date: {UPDATE}."


def test_every_family_has_a_pinned_call():
    families = {(op.label, family) for op in OPS.values() for family in op.families}
    assert {(op.label, config.family) for op, _, config, _ in pinned.FAMILY_CALLS.values()} == families


def test_a_pin_follows_what_a_kernel_does_and_not_its_spelling(in_compiler, tmp_path):
    source = Path(pointer.__file__).read_text()
    respelled = "# Every line moves.\n" + re.sub(r"\b(acc|offs_m|partials|pointer_gemm)\b", r"z_\1", source)
    digests = []
    for index, text in enumerate([source, respelled, source.replace('".cg"', '".ca"')]):
        (path := tmp_path / f"pointer_{index}.py").write_text(text)
        digests.append(in_compiler(pinned.edited_pointer_digest, path))
    assert digests[0] == digests[1] != digests[2]
