"""CANN's statistics files, and loose files of tensors."""

import shutil

import numpy as np
import pytest

import opdiff
from opdiff.core.errors import OpdiffError
from opdiff.core.tensor import Tensor
from opdiff.emulation.planting import Fault
from opdiff.formats.runs import find_runs, read_run
from tests.report.results import emulator
from tests.summaries.dumps import blamed

HEADER = (
    "Input/Output,Index,Data Size,Data Type,Format,Shape,Max Value,Min Value,Avg Value,Count,"
    "Nan Count,Negative Inf Count,Positive Inf Count\n"
)
ROW = "Output,0,8,DT_FLOAT16,ND,2x2,4,1,2.5,4,0,0,0\n"
NAME = "Relu.y.1.0.1700000000000000.csv"


def as_statistics(dumps, folder):
    """As a device writes them: of the stored values, padding included, with six digits."""
    folder.mkdir()
    for op in read_run(dumps).ops:
        lines = [HEADER]
        for role, slots in (("Input", op.inputs), ("Output", op.outputs)):
            for slot, x in slots.items():
                values, shape = x.stored().astype("f8"), "x".join(map(str, x.shape))
                lines.append(
                    f"{role},{slot},{x.nbytes},DT_{x.dtype.ge_name},{x.layout},{shape},"
                    f"{values.max():g},{values.min():g},{values.mean():g},{x.size},0,0,0\n"
                )
        (folder / f"{op.path.rpartition('/')[2]}.csv").write_text("".join(lines))
    return folder


@pytest.mark.parametrize("is_faulty", [False, True])
def test_a_compiled_model_is_checked_by_its_statistics(tmp_path, is_faulty):
    emulator().write_run(run := tmp_path / "run", [Fault("scale", "conv2", 2.0)] * is_faulty)
    tables = as_statistics(find_runs(run / "npu")[0], tmp_path / "tables")
    result = opdiff.compare(tables, run / "reference", run / "graph.json", tmp_path / "out")
    assert blamed(result) == [("conv2relu2", "statistics")] * is_faulty
    assert result.verdict == ("diverge" if is_faulty else "agree")


@pytest.mark.parametrize(
    ("text", "verdict"),
    [
        (HEADER + ROW, "agree"),
        ("\ufeff\r\n" + (HEADER + ",,,\n\n" + ROW).replace("\n", "\r\n"), "agree"),
        ((HEADER + ROW).lower().replace(",", ", "), "agree"),
        ("Input/Output,Index,Data Type,Shape,Max Value,Min Value,l2norm\n"
         "Output,0,DT_FLOAT,2x2,4,1,5.47723\n", "agree"),
        (HEADER + ROW.rstrip(), "inconclusive"),
        (HEADER + ROW + ROW.replace("Output", "Total"), "inconclusive"),
        (HEADER + ROW.replace("2.5", "3.5"), "diverge"),
        (HEADER + ROW.replace("4,0,0,0", "4,1,0,0"), "diverge"),
        (HEADER + ROW.replace("4,0,0,0", "4,0,0,1"), "diverge"),
        (HEADER + ROW[:30], "inconclusive"),
        (HEADER + ROW.replace("2.5", "2,5"), "inconclusive"),
        ((HEADER + ROW).replace(",", ";"), "inconclusive"),
    ],
)  # fmt: skip
def test_statistics_files_are_read_as_people_save_them(tmp_path, text, verdict):
    for side in "ag":
        (tmp_path / side).mkdir()
    (tmp_path / "a" / NAME).write_bytes(text.encode())
    np.save(tmp_path / "g" / "y.0.1700000000000000.npy", np.array([[1, 2], [3, 4]], "f4"))
    result = opdiff.compare(tmp_path / "a", tmp_path / "g")
    assert result.verdict == verdict
    assert verdict != "inconclusive" or NAME in result.summary


def test_values_are_not_made_up_from_statistics(tmp_path):
    (tmp_path / NAME).write_text(HEADER + ROW)
    with pytest.raises(OpdiffError, match="statistics, not values"):
        read_run(tmp_path / NAME).ops[0].outputs[0].read()


def values_in(path):
    tensors = {op.name: op.outputs[0] for op in read_run(path).ops}
    return {k: x.read().tolist() if isinstance(x, Tensor) else x.reason for k, x in tensors.items()}


def test_loose_files_hold_what_their_libraries_saved(tmp_path):
    torch, files = pytest.importorskip("torch"), pytest.importorskip("safetensors.torch")
    x = torch.arange(12.0).reshape(3, 4)
    layer = torch.nn.Linear(2, 2)
    saved = {
        "part": x.t()[1:],
        "half": x.bfloat16(),
        "tiny": x.to(torch.float8_e4m3fn),
        "on": x > 3,
    }
    for name, tensor in saved.items():
        torch.save(tensor, tmp_path / f"{name}.pt")
    torch.save({"w": layer.weight, "more": [x.long(), 3, None]}, tmp_path / "d.PT")
    torch.save(layer.state_dict(), tmp_path / "fc.pth", pickle_protocol=4)
    files.save_file({"a": x.half(), "b": x.bfloat16()}, tmp_path / "s.safetensors", {"by": "me"})
    files.save_file({"value": x}, tmp_path / "only.safetensors")
    saved |= dict.fromkeys(["d.more.0", "s.a", "s.b", "only"], x)
    saved |= {"d.w": layer.weight, "fc.weight": layer.weight, "fc.bias": layer.bias}
    assert values_in(tmp_path) == {name: x.float().tolist() for name, x in saved.items()}
    assert list(values_in(tmp_path / "s.safetensors")) in (["a", "b"], ["b", "a"])


def test_a_pt_folder_is_compared_with_an_npy_folder(tmp_path):
    torch = pytest.importorskip("torch")
    x = np.linspace(0, 1, 64, dtype="f4")
    for side in "ag":
        (tmp_path / side).mkdir()
    for name, gain in (("x", 1), ("y", 2)):
        torch.save(torch.from_numpy(x * gain), tmp_path / "a" / f"{name}.pt")
        np.save(tmp_path / "g" / name, x)
    assert blamed(opdiff.compare(tmp_path / "a", tmp_path / "g")) == [("y", "scale")]
    shutil.copy(tmp_path / "g" / "x.npy", tmp_path / "a")
    with pytest.raises(OpdiffError, match="both hold a tensor named x"):
        read_run(tmp_path / "a")


def test_a_pickle_is_never_run(tmp_path):
    torch = pytest.importorskip("torch")

    class Opener:
        def __reduce__(self):
            return open, (str(tmp_path / "opened"), "w")

    torch.save(Opener(), tmp_path / "x.pt")
    assert "holds no tensor" in values_in(tmp_path)["x"] and not (tmp_path / "opened").exists()


@pytest.mark.parametrize(("shape", "verdict"), [("0", "agree"), ("2", "inconclusive")])
def test_the_figures_of_a_tensor_with_no_elements_are_ignored(tmp_path, shape, verdict):
    for side, stale in {"a": "4,1,2.5", "g": "900,-7,33"}.items():
        (tmp_path / side).mkdir()
        empty = f"Output,1,0,DT_FLOAT,ND,{shape},{stale},0,0,0,0\n"
        (tmp_path / side / NAME).write_text(HEADER + ROW + empty)
    assert opdiff.compare(tmp_path / "a", tmp_path / "g").verdict == verdict
