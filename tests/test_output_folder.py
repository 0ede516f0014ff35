"""An output folder that holds an earlier answer, or that cannot be written."""

import os
import signal
import subprocess
import sys
from functools import partial

import numpy as np
import pytest

import opdiff

SIDES = ("-m", "a", "-g", "g")
FILE = "y.0.1700000000000000.npy"


@pytest.fixture
def passed(tmp_path, monkeypatch):
    """A folder in which a comparison has agreed."""
    monkeypatch.chdir(tmp_path)
    for side in "ag":
        os.mkdir(side)
        np.save(f"{side}/{FILE}", np.arange(6, dtype="f4"))
    assert opdiff.compare("a", "g", out="out", junit="junit.xml").verdict == "agree"
    return tmp_path


@pytest.mark.parametrize("stop", ["SIGINT", "SIGKILL"])
@pytest.mark.parametrize("module", ["orjson"])
@pytest.mark.parametrize("command", [("compare", *SIDES, "-out", "out"), ("report", "out")])
def test_a_run_that_is_stopped_in_an_import_leaves_no_pass(passed, command, module, stop):
    (passed / f"{module}.py").write_text(f"import signal\nsignal.raise_signal(signal.{stop})")
    run = subprocess.run(
        [sys.executable, "-m", "opdiff", *command, "--junit", "junit.xml"],
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(passed), *sys.path])},
        preexec_fn=partial(signal.signal, signal.SIGINT, signal.SIG_DFL),
    )
    assert run.returncode == (130 if stop == "SIGINT" else -signal.SIGKILL)
    assert [path.name.startswith("junit_") for path in passed.glob("*.xml")] == [True]
    if command[0] == "compare":
        assert not list(passed.glob("out/report.*"))
        assert len(list(passed.glob("out/report_*"))) == 2


# Root may write anywhere, so the child gives up its capabilities. It still owns its files.
AS_A_USER = """
import ctypes, os, sys
from opdiff.cli.main import main
if os.geteuid() == 0:
    header, nothing = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    assert ctypes.CDLL(None).capset(header, nothing) == 0
for line in sys.argv[1:]:
    assert main(line.split()) == 2, line
"""
WRITERS = [
    "compare -m a -g g -out {}",
    "compare -m a -g g -op y -out {}",
    "compare -m a -g g -map -out {}",
    "compare -m steps -g steps -out {}",
    "compare -m a -g g -out fresh --junit {}/junit.xml",
    "report kept -out {}",
    f"file_compare -m a/{FILE} -g g/{FILE} -out {{}}",
    "convert -d demo/npu -out {}",
    "capture demo/model.onnx --input image=demo/input.npy -out {}",
    "emulate demo/model.onnx --input image=demo/input.npy --dump -out {}",
    "extract -m demo/npu -g demo/reference -f demo/graph.json -op conv2 -out {}",
    "demo -out {}",
    "remove-inplace -i net.prototxt -o {}/new.prototxt",
]


@pytest.mark.skipif(sys.platform != "linux", reason="capabilities are Linux's")
def test_every_command_names_a_folder_that_it_cannot_write(passed):
    pytest.importorskip("onnxruntime")
    opdiff.demo("demo")
    opdiff.compare("a", "g", out="kept")
    os.rename("junit.xml", "out/junit.xml")
    for step in ("steps/0", "steps/1"):
        os.makedirs(step)
        np.save(f"{step}/{FILE}", np.ones(3))
    (passed / "net.prototxt").write_text(
        'input: "x" layer { name: "r" type: "ReLU" bottom: "x" top: "x" }'
    )
    os.mkdir("empty")
    before = sorted(os.listdir("out"))
    for folder in ("out", "empty"):
        os.chmod(folder, 0o500)
    places = [(line, folder) for folder in ("out", "empty", "empty/below") for line in WRITERS]
    lines = [line.format(folder) for line, folder in places]
    run = subprocess.run([sys.executable, "-c", AS_A_USER, *lines], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    for said, (_, folder) in zip(run.stderr.splitlines(), places, strict=True):
        assert said.startswith(f"opdiff: {folder}")
        assert "Choose another" in said
    assert sorted(os.listdir("out")) == before
