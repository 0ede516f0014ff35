"""One faulty kernel on the emulated float16 device, beside its healthy twin."""

from collections.abc import Callable
from typing import NamedTuple
from unittest.mock import patch

import numpy as np

import opdiff
from opdiff.emulation.builder import Builder
from opdiff.emulation.emulator import Emulator
from opdiff.emulation.faults import KINDS, FaultVariant
from opdiff.emulation.planting import Fault
from opdiff.frameworks.onnx_model import OnnxModel

WHERE = ("tail", "range", "channel")  # right for a fault that depends on the size alone


class Case(NamedTuple):
    report: str  # a GitHub issue or pull request
    right: tuple[str, ...]
    x: np.ndarray
    node: tuple  # the type, the inputs after `x`, and the attributes
    kernel: Callable  # from the emulator's Site and the operator's inputs, to what it gives
    opset: int = 13


def normal(*shape, scale=1.0, seed=0):
    return np.float32(np.random.default_rng(seed).normal(0, scale, shape))


def affine(count):
    return [1 + normal(count, scale=0.2, seed=1), normal(count, scale=0.2, seed=2)]


def write(case, folder):
    """Writes a faulty run and its healthy twin, and gives the faulty operator's name."""
    net, (kind, rest, attrs) = Builder(), case.node
    result = net.add("Neg", "after", net.add(kind, "op", "x", *rest, **attrs))
    model = net.model("case", {"x": case.x.shape}, {result: None}, case.opset)
    emulator = Emulator(OnnxModel(model), {"x": case.x}, overflow="inf", fusion="off")
    emulator.write_run(folder / "healthy")

    def corrupt(site):
        inputs = map(site.device.as_in_model, site.step.kernel.inputs, site.inputs)
        return case.kernel(site, *inputs).reshape(site.x.shape)

    with patch.dict(KINDS, case={"case": FaultVariant(corrupt, lambda step, _: bool(step.kernel))}):
        return emulator.write_run(folder / "faulty", [Fault("case", "op")]).planted[0].op


def compared(folder, with_model):
    paths = (folder / name for name in ("npu", "reference", "graph.json"))
    return opdiff.compare(*paths, model=folder / "model.onnx" if with_model else None)
