"""The commands of the TensorFlow, Caffe and msprobe pages, as printed, up to the culprit."""

import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

import opdiff
from opdiff.core.run import ModelFiles
from opdiff.emulation.emulator import Emulator
from opdiff.emulation.foreign import load
from opdiff.emulation.planting import Fault
from tests.capture import cnn
from tests.capture.boards import write_board
from tests.support import DATA, extra, needs_shared

DOCS = Path(__file__).resolve().parents[1] / "docs" / "guides"
FILTER_GRADIENT = "gradients/block1/Conv2D_grad/Conv2DBackpropFilter"


def printed(page, start):
    """The arguments of the page's first command that begins so."""
    text = (DOCS / page).read_text("utf-8").replace("\\\n", "")
    return shlex.split(re.search(rf"^\$ opdiff ({start}.*)", text, re.MULTILINE)[1])


def culprits(done):
    report = opdiff.load_report("result")
    names = [finding.op for finding in report.culprits]
    assert (done.code, report.verdict) == ((1, "diverge") if names else (0, "agree"))
    return names


@pytest.fixture(scope="module")
def step(tmp_path_factory):
    extra("tensorflow")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("step"))
        cnn.record_step()
    return folder / "tf_reference"


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize("mode", ["all", "output"])
@pytest.mark.parametrize("faults", [[], [Fault("scale", FILTER_GRADIENT, 0.02)]])
def test_a_training_step_in_float16_agrees_unless_a_filter_gradient_is_2_percent_off(
    cli, step, here, faults, mode
):
    (here / "tf_reference").symlink_to(step)
    model = load(ModelFiles("tf_reference"))
    Emulator(model, model.network.recorded_inputs).write_run("trial", faults, mode)
    done = cli(*printed("tensorflow-training.md", "compare -m trial"))
    assert culprits(done) == [fault.op for fault in faults]


def test_the_tensorflow_trial_names_the_fault_that_it_plants(cli, step, here):
    (here / "tf_reference").symlink_to(step)
    assert cli(*printed("tensorflow-training.md", "emulate")).code == 0
    assert culprits(cli(*printed("tensorflow-training.md", "compare -m trial"))) == [
        FILTER_GRADIENT
    ]
    assert cli(*printed("tensorflow-training.md", "dump-config trial")).code == 0


@pytest.mark.parametrize("layer", [None, "conv1", "norm1", "res/conv2", "pool2", "fc", "prob"])
def test_a_boards_dumps_agree_with_no_precision_unless_a_layer_is_1_percent_off(cli, here, layer):
    extra("cv2")
    cnn.write_caffe(here)
    model = load(ModelFiles("deploy.prototxt", "net.caffemodel"))
    emulator = Emulator(model, {"data": np.load("input.npy")})
    planted = emulator.write_run("run", [Fault("scale", layer, 0.01)] if layer else []).planted
    write_board(here / "run", here / "board_dumps", here / "net.json")
    for command in ("dump-config", "capture"):
        assert cli(*printed("caffe-hi3403.md", command)).code == 0
    done = cli(*printed("caffe-hi3403.md", "compare -m board_dumps"))
    assert culprits(done) == [fault.op for fault in planted]


def test_the_caffe_trial_names_the_fault_that_it_plants(cli, here):
    extra("cv2")
    cnn.write_caffe(here)
    for command in ("capture", "emulate"):
        assert cli(*printed("caffe-hi3403.md", command)).code == 0
    assert culprits(cli(*printed("caffe-hi3403.md", "compare -m trial"))) == ["pool1"]


@needs_shared
def test_msprobes_dumps_agree_until_a_result_is_nan_which_needs_no_reference(cli, here):
    for name in ("npu_dump", "gpu_dump"):
        shutil.copytree(DATA / "msprobe/statistics_L0", here / name)
    (here / "dumps").symlink_to("npu_dump")
    both, alone = (printed("msprobe.md", f"compare -m {name}") for name in ("npu_dump", "dumps"))
    assert (cli(*both).code, cli(*alone).code) == (0, 2)

    call, file = "Module.relu.ReLU.forward.0", min(here.glob("npu_dump/**/dump.json"))
    dump = json.loads(file.read_text())
    dump["data"][call]["output"][0].update(dict.fromkeys(("Max", "Min", "Mean", "Norm"), np.nan))
    file.write_text(json.dumps(dump))
    assert culprits(cli(*both)) == culprits(cli(*alone)) == [call]
