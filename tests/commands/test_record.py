"""`autotune record`."""

import json
import signal
import subprocess
import sys
import textwrap

import pytest

from support import DEVICE, ROOT, python

RECORD = "-m", "autotune", "record", "-o"


@pytest.fixture
def script(tmp_path):
    def written(text):
        (path := tmp_path / "program.py").write_text(f"import torch\nDEVICE = '{DEVICE}'\n{textwrap.dedent(text)}")
        return path

    return written


def products(path):
    calls = [each for each in json.loads(path.read_text())["calls"] if each["op"] == "gemm"]
    return {
        (each["m"], each["n"], each["k"], each["layout"], each["dtype"], each["bias"]): each["count"] for each in calls
    }


def test_every_mode_process_and_kind_of_call_is_counted(script, tmp_path):
    program = script("""
        import multiprocessing, os, sys
        from autotune import dispatch

        def rank(size):
            x = torch.ones(size, size, device=DEVICE)
            x @ x
            os._exit(0)

        if __name__ == "__main__":
            for method, size in (("fork", 9), ("spawn", 9), ("fork", 10)):
                process = multiprocessing.get_context(method).Process(target=rank, args=(size,))
                process.start()
                process.join()
            layer, x = torch.nn.Linear(16, 24, device=DEVICE), torch.ones(2, 4, 16, device=DEVICE, requires_grad=True)
            layer(x).square().sum().backward()
            with torch.inference_mode(), torch.autocast(x.device.type, torch.float16):
                for _ in range(3):
                    layer(x).clamp(min=0.5)
                    dispatch.gated_linear(x[0], layer.weight, layer.weight)
            x.long() * 2, x.double() @ x.double().mT
            print(*sys.argv[1:], "elsewhere" in sys.modules)
            sys.exit(3)
    """)
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['elsewhere'] = sys")
    output, path = tmp_path / "work.json", ":".join([str(tmp_path), *filter(None, sys.path)])
    result = python(*RECORD, output, "--", sys.executable, program, "-o", "--help", PYTHONPATH=path)
    assert (result.returncode, result.stdout) == (3, "-o --help True\n"), result.stderr
    assert products(output) == {
        (9, 9, 9, "NN", "fp32", False): 2,
        (10, 10, 10, "NN", "fp32", False): 1,
        (8, 24, 16, "NT", "fp32", True): 1,
        (8, 16, 24, "NN", "fp32", False): 1,
        (24, 16, 8, "TN", "fp32", False): 1,
        (8, 24, 16, "NT", "fp16", True): 3,
        (4, 24, 16, "NT", "fp16", False): 3,
    }
    calls = {(each["op"], each["dtype"]): each["count"] for each in json.loads(output.read_text())["calls"]}
    assert (calls["clamp_min", "fp16"], calls["mul", "int64"]) == (3, 1)
    assert "left out 1 call: there is no kernel for torch.float64" in result.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_what_was_seen_is_kept_when_the_program_is_stopped(script, tmp_path, number):
    program = script("""
        import time
        x = torch.ones(8, 8, device=DEVICE)
        for _ in range(5):
            x @ x
        print(flush=True)
        time.sleep(600)
    """)
    command = [sys.executable, *RECORD, tmp_path / "work.json", "--", sys.executable, program]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True
    ) as recorder:
        recorder.stdout.readline()
        recorder.send_signal(number)
        assert recorder.wait(120) == 128 + number
    assert products(tmp_path / "work.json") == {(8, 8, 8, "NN", "fp32", False): 5}


def test_mistakes_cost_no_run_and_no_earlier_recording(tmp_path):
    output = tmp_path / "work.json"
    output.write_text("earlier")
    for arguments, code, message in [
        ((tmp_path / "no/work.json", "--", "touch", tmp_path / "ran"), 2, "cannot write"),
        ((output, "--", "no-such-program"), 2, "cannot run no-such-program"),
        ((output, "--", "false"), 1, "no call that can be tuned"),
    ]:
        result = python(*RECORD, *arguments)
        assert (result.returncode, message in result.stderr) == (code, True), result.stderr
    assert (output.read_text(), (tmp_path / "ran").exists()) == ("earlier", False)


def test_the_programs_precision_is_recorded_and_the_tuning_of_its_kernels_is_not(script, tmp_path):
    program = script(f"""
        import sys
        sys.path.append({str(ROOT / "examples")!r})
        from add_rmsnorm import add_rmsnorm
        from autotune import dispatch

        x = torch.ones(2, 8, device=DEVICE)
        dispatch.configure(precision="tf32x3")
        add_rmsnorm(x, x, x[0])[0] @ x.T
    """)
    python(*RECORD, tmp_path / "work.json", "--", sys.executable, program)
    [call] = json.loads((tmp_path / "work.json").read_text())["calls"]
    assert (call["op"], call["precision"]) == ("gemm", "tf32x3")
