import json
import shutil

import numpy as np
import pytest

from opdiff.api.compare import compare
from opdiff.formats.runs import read_run
from tests.capture.runs import arrays
from tests.support import DATA, needs_shared

pytestmark = needs_shared
DUMPS = DATA / "msprobe"


@pytest.mark.parametrize("name", ["tensor_L0", "tensor_L0_bfloat16", "tensor_L1"])
def test_every_tensor_has_the_extremes_that_msprobe_noted(name):
    noted = {}

    def note(entry):
        if "data_name" in entry:
            noted[entry["data_name"]] = (entry["dtype"], entry["Min"], entry["Max"])
        return entry

    json.loads(next((DUMPS / name).rglob("dump.json")).read_text(), object_hook=note)
    ops = read_run(DUMPS / name).ops
    found = {
        t.path.rpartition("/")[2]: (f"torch.{t.dtype}", t.read().min(), t.read().max())
        for op in ops
        for t in (*op.inputs.values(), *op.outputs.values())
    }
    assert found == noted


def test_slots_do_not_depend_on_missing_gradients_or_their_order():
    assert list(read_run(DUMPS / "tensor_L1").find("Functional.conv2d.0.backward").outputs) == [
        1,
        2,
    ]
    saved = arrays(DUMPS / "tensor_L0")
    for module in ("fc.Linear", "conv.Conv2d"):
        assert saved[f"Module.{module}.parameters_grad.0:0"].ndim == 1
    expected = saved["Module.conv.Conv2d.forward.0:0"].clip(0)
    np.testing.assert_array_equal(saved["Module.relu.ReLU.forward.0:0"], expected)


@pytest.mark.parametrize("keep", [None, 0, 700])
def test_a_lost_or_truncated_file_costs_only_its_own_tensor(tmp_path, keep):
    copy = shutil.copytree(DUMPS / "tensor_L0", tmp_path / "dump")
    (file,) = copy.rglob("Module.relu.ReLU.forward.0.output.0.pt")
    file.unlink() if keep is None else file.write_bytes(file.read_bytes()[:keep])
    lost = arrays(DUMPS / "tensor_L0").keys() - arrays(copy).keys()
    assert lost == {"Module.relu.ReLU.forward.0:0"}
    reason, damaged = read_run(copy).find("Module.relu.ReLU.forward.0").outputs[0]
    assert damaged and file.name in reason


@pytest.mark.parametrize(
    ("actual", "reference"), [("tensor_L0_bfloat16", "tensor_L0"), ("tensor_L1", "tensor_L1")]
)
def test_two_healthy_dumps_agree(tmp_path, actual, reference):
    result = compare(shutil.copytree(DUMPS / actual, tmp_path / "dump"), DUMPS / reference)
    assert (result.verdict, result.coverage.share) == ("agree", 1)


def test_a_wrong_gradient_is_blamed(tmp_path):
    copy = shutil.copytree(DUMPS / "tensor_L0", tmp_path / "dump")
    tensor = read_run(copy).find("Module.fc.Linear.parameters_grad.0").outputs[1]
    np.memmap(tensor.path, "f4", "r+", tensor.offset, tensor.shape)[:] *= 2
    (finding,) = compare(copy, DUMPS / "tensor_L0").culprits
    assert finding.op == "Module.fc.Linear.parameters_grad.0"
