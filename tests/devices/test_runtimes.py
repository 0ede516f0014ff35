"""The real runtimes, and users' own commands, each in its child process."""

import os
import shlex
import signal
import subprocess
import sys
from contextlib import closing
from functools import partial
from importlib.util import find_spec

import numpy as np
import onnx
import pytest
from onnx import helper

import opdiff
from opdiff.devices.children import DeviceFailed, Host
from opdiff.devices.exchange import load_arrays, save_arrays
from opdiff.devices.onnx_runtime import OnnxRuntime
from opdiff.devices.protocol import BuildOptions
from opdiff.devices.users_own import CommandDevice
from opdiff.emulation.builder import Builder
from opdiff.pipeline.on_device.bench import Bench
from opdiff.pipeline.on_device.subject import subject_of
from tests.devices.small_models import residual_blocks, sound
from tests.support import ROOT


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return residual_blocks(tmp_path / "my 模型's.onnx")


@pytest.fixture(scope="module")
def onnxruntime():
    with closing(OnnxRuntime()) as device:
        yield device


def command(code):
    return shlex.join([sys.executable, "-c", code])


def test_an_unnamed_node_that_float16_breaks_is_found_and_can_be_kept(tmp_path, onnxruntime):
    net = Builder()
    x = net.add("Mul", "tiny", net.add("Relu", "first", "x"), np.float32([1e-9]))
    x = net.add("Mul", "huge", x, np.float32([1e9]))
    proto = net.model("m", {"x": [8, 8]}, {x: [8, 8]}, opset=17)
    for node in proto.graph.node:
        node.name = ""
    onnx.save(proto, path := tmp_path / "m.onnx")
    options = {"device": onnxruntime, "precision": "float16"}
    causes = {each.op: each.cause for each in opdiff.run(path, **options).culprits}
    assert causes["Mul_1"] == "underflow"
    result = opdiff.run(path, tmp_path / "out", keep_float32=["Mul_1", "Mul_2"], **options)
    assert result.verdict == "agree" and "may not show here" in result.notes[-1]
    assert result.device.build_command == ("python", "build.py")
    subprocess.run([sys.executable, "build.py"], cwd=tmp_path / "out/device_run/build", check=True)
    x = np.ones((8, 8), np.float32)
    (y,) = sound(str(tmp_path / "out/device_run/build/model_float16.onnx"), {"x": x}).values()
    np.testing.assert_allclose(y, x, rtol=1e-3)


@pytest.mark.parametrize("factor", [[2e5], [1e5, 1, -3e5, 2] * 2], ids=["one", "several"])
def test_a_constant_that_float16_cannot_hold_is_named(tmp_path, onnxruntime, factor):
    net = Builder()
    x = net.add("Mul", "grow", net.add("Sigmoid", "first", "x"), np.float32(factor))
    x = net.add("Mul", "shrink", x, np.float32([1e-4]))
    onnx.save(net.model("m", {"x": [8, 8]}, {x: [8, 8]}, opset=17), path := tmp_path / "m.onnx")
    (culprit,) = opdiff.run(path, device=onnxruntime, precision="float16").culprits
    assert (culprit.op, culprit.cause) == ("grow", "overflow") and "constant" in culprit.evidence


def test_onnxruntime_names_the_passes_that_it_used_and_turns_them_off(model, onnxruntime):
    bench, source = Bench(onnxruntime), subject_of(model).source
    for off, is_used in (((), True), (("MatMulAddFusion",), False)):
        with bench.built(source, BuildOptions(passes_off=off)) as built:
            assert ("MatMulAddFusion" in built.passes()) == is_used
    with pytest.raises(opdiff.OpdiffError, match=r"no pass named 'MatMulAdd'.*MatMulAddFusion"):
        opdiff.run(model, device=onnxruntime, passes_off="MatMulAdd")


def test_openvino_agrees_in_float32(model, cli):
    if not find_spec("openvino"):
        pytest.skip("OpenVINO is not installed")
    done = cli("run", model, "--device", "OpenVINO:cpu")
    assert (done.code, "in float32" in done.out) == (0, True), done


def test_the_manuals_runner_is_a_device(model, cli):
    page = (ROOT / "docs/guides/run.md").read_text("utf-8")
    runner = page.partition("```python\n")[2].partition("```")[0]
    model.with_name("my runner.py").write_text(runner)
    assert cli("run", model, "--device-command", f"'{sys.executable}' 'my runner.py'").code == 0


def test_a_report_does_not_hold_the_commands_arguments():
    assert CommandDevice(["/bin/board", __file__, "secret"], 1).name == "board test_runtimes.py"


@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("import os; print('bye', flush=True); os.kill(os.getpid(), 9)", "crashed: Killed"),
        ("print('bye'); raise SystemExit(3)", "status 3"),
        ("import time; print('bye', flush=True); time.sleep(60)", "did not finish in 1 s"),
        ("print('bye')", "outputs cannot be read: No such file"),
        ("import sys; print('bye'); open(sys.argv[3], 'w').write('PK')", "cannot be read"),
        ("import sys, shutil; print('bye'); shutil.copy(*sys.argv[2:])", "It returned: x."),
    ],
)
def test_a_command_that_fails_gives_its_last_lines(model, cli, code, said):
    limit = 1 if "sleep" in code else 60
    done = cli("run", model, "--device-command", command(code), "--timeout", limit)
    assert (done.code, done.out) == (2, "")
    assert said in done.err and done.err.endswith("Its last lines:\n  bye\n")


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_run_that_is_stopped_leaves_no_process_and_no_folder(model, tmp_path, stop):
    (scratch := tmp_path / "scratch").mkdir()
    runner = shlex.join(
        ["sh", "-c", f"echo $$ > pid; sleep 0.5; kill -{stop:d} $PPID; exec sleep 30"]
    )
    done = subprocess.run(
        [sys.executable, "-m", "opdiff", "run", model, "--device-command", runner],
        env=os.environ | {"TMPDIR": str(scratch)},
        preexec_fn=partial(signal.signal, stop, signal.SIG_DFL),
    )
    assert (done.returncode, [*scratch.glob("opdiff-*")]) == (128 + stop, [])
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), 0)


def test_arrays_keep_any_name(tmp_path):
    names = ["a", "a.npy", "file", "/层 1/../y:0"]
    save_arrays(path := tmp_path / "x.npz", {x: np.array(n) for n, x in enumerate(names)})
    assert load_arrays(path) == {name: n for n, name in enumerate(names)}


def test_a_host_starts_again_after_a_crash():
    with closing(Host("it", "os", 60)) as host:
        os.kill(first := host.call("getpid"), signal.SIGKILL)
        with pytest.raises(DeviceFailed, match="it crashed"):
            host.call("getpid")
        assert host.call("getpid") != first


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--device onxruntime", "Nearest names: onnxruntime"),
        ("--device onnxruntime:nope --timeout 99999999999", "only these providers"),
        ("--device onnxruntime --precision bfloat16", "float32 or float16"),
        ("--device onnxruntime --keep-float32 bias0", "already in float32"),
        ("--device onnxruntime --build-args fast", "KEY=VALUE"),
        ("--device emulator --keep-float32 bais0", "no node named"),
        ("--device emulator --keep-unquantised bias0", "--precision int8"),
        ("--device emulator --atc-args=--x", "does not take"),
        ("--device emulator --om m.om", "only for --device ascend"),
        ("--device emulator --timeout 0", "above 0"),
        ("--device emulator --device-command x", "not both"),
        ("--device-command ./absent", "Cannot start ./absent"),
        ("--device-command ''", "is empty"),
        ('--device-command "a \'b"', "quotation mark"),
    ],
)
def test_a_mistake_is_refused_with_its_cause(model, cli, flags, said):
    done = cli("run", model, *shlex.split(flags))
    assert (done.code, said in done.err) == (2, True), done.err


def test_an_output_that_is_no_tensor_is_refused(model, cli):
    proto = onnx.load(model)
    proto.graph.node.append(helper.make_node("SequenceConstruct", ["x"], ["list"]))
    proto.graph.output.append(helper.make_tensor_sequence_value_info("list", 1, None))
    onnx.save(proto, model)
    assert "The output list of" in cli("run", model, "--device", "onnxruntime").err
