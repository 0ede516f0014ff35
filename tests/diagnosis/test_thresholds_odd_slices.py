"""A fault in part of a faint slice is found, though the worst element lies elsewhere."""

import numpy as np
import pytest

from opdiff.diagnosis.evidence import odd_slices
from opdiff.emulation.builder import Builder
from tests.diagnosis.runs import HandMade, NpyDevice, half, normal


def noisy(x):
    return (x + 0.004 * np.abs(x) * normal(*x.shape, seed=9)).astype("f2")


def held(*shape, seed=0):
    return normal(*shape, seed=seed).astype("f2").astype("f4")


def column():
    w = held(64, 128, seed=1) / 8
    w[:, 77] /= 8
    return "MatMulV2", held(1024, 64), w, np.matmul, np.s_[-128:, 77], {}


def row():
    x = held(256, 64)
    x[200] /= 8
    return "MatMulV2", x, held(64, 1024, seed=1) / 8, np.matmul, np.s_[200, -128:], {}


def batched():
    w = held(8, 64, 64, seed=1) / 8
    w[..., 40] /= 8
    return "BatchMatMul", held(8, 128, 64), w, np.matmul, np.s_[5, :, 40], {}


def channel():
    w = held(32, 16, 1, 1, seed=1) / 4
    w[21] /= 8
    attrs = {"strides": [1] * 4, "pads": [0] * 4, "data_format": "NCHW"}

    def convolved(x, w):
        return np.einsum("nchw,oc->nohw", x, w[..., 0, 0])

    return "Conv2D", held(4, 16, 32, 32), w, convolved, np.s_[2, 21, 16:], attrs


def scaled():
    w = np.ones(128, "f4")
    w[99] /= 8
    return "Mul", held(1024, 128), w, np.multiply, np.s_[-128:, 99], {}


def culprits(folder, case, gain):
    kind, x, w, function, place, attrs = case()
    run = HandMade(folder).add("x", "Data", [], half(x)).add("w", "Data", [], half(w))
    y = function(noisy(x).astype("f4"), w)
    y[place] *= gain
    run.add("pre", "Custom", ["x"], (noisy(x), x))
    run.add("op", kind, ["pre", "w"], (y.astype("f2"), function(x, w)), attrs=attrs)
    return [each.op for each in run.compare(jobs=1).culprits]


@pytest.mark.parametrize("case", [column, row, batched, channel, scaled])
def test_a_second_sample_finds_it(tmp_path, monkeypatch, case):
    assert culprits(tmp_path / "faulty", case, 1.05) == ["op"]
    assert culprits(tmp_path / "healthy", case, 1) == []
    monkeypatch.setattr(odd_slices, "_MOST_LOOKS", 0)
    assert culprits(tmp_path / "one sample", case, 1.05) == []


@pytest.mark.parametrize(("gain", "looks"), [(1.03, 1), (1, 1), (1.03, 0)])
def test_it_does_so_with_the_model(tmp_path, monkeypatch, gain, looks):
    monkeypatch.setattr(odd_slices, "_MOST_LOOKS", looks)
    x, w, net = held(1 << 14, 64), column()[2], Builder()
    device = NpyDevice(tmp_path, net, [net.add("MatMul", "op", net.add("Neg", "pre", "x"), w)], -x)
    next(device.folder.glob("x.*")).unlink()  # so that nothing is blamed for the noise
    device.save("pre", noisy(x))
    y = noisy(x).astype("f4") @ w
    y[2048:4096, 77] *= gain
    found = device.save("op", y.astype("f2")).compare().culprits
    assert [each.op for each in found] == ["op"] * (gain > 1 and looks > 0)


@pytest.mark.parametrize(("times", "looks"), [(1.1, 0), (1.5, 1)], ids=["even", "odd"])
def test_only_a_slice_that_stands_out_is_read(tmp_path, monkeypatch, times, looks):
    x, read = np.sign(normal(1024, 64)), []
    ours = x + np.sign(normal(1024, 64, seed=1)) * np.where(np.arange(64) == 7, times, 1) / 128
    monkeypatch.setattr(odd_slices, "_worst_in_slice", lambda each: read.append(each) or (0, 0))
    run = HandMade(tmp_path).add("pre", "Custom", [], (ours.astype("f2"), x))
    run.add("op", "Neg", ["pre"], (-ours.astype("f2"), -x)).compare(jobs=1)
    assert len(read) == looks
