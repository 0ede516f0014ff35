"""Values and small runs that the tests of several rules share."""

from functools import partial

import numpy as np

import opdiff
from tests.diagnosis.runs import HandMade, NpyDevice, half, normal

VALUES = normal(24, 80)


DROPPED = [VALUES * (normal(24, 80, seed=seed) > -0.84) / 0.8 for seed in (1, 2)]


DRAWN = half(DROPPED[0])[0], DROPPED[1]


def excused(result):
    return [(finding.op, finding.cause) for finding in result.excused]


def narrow(values):
    return np.asarray(values, np.float16)


def at(place, value):
    def fault(values):
        values[place] = value
        return values

    return fault


def flipped_gate(folder, fault=np.copy):
    x, gradient = normal(64, 256), normal(64, 256, seed=1)
    x[0, 0], gradient[0, 0] = -1e-4, 3
    rounded = at((0, 0), 1e-4)(narrow(x))
    sides = narrow(fault(narrow(gradient) * (rounded > 0))), gradient * (x > 0)
    run = HandMade(folder).add("x", "Data", [], (rounded, x)).add("dy", "Data", [], half(gradient))
    return run.add("gate", "ReLUBackward", ["dy", "x"], sides), sides


def replayed(folder, kind, inputs, pair, attrs=None):
    run, names = HandMade(folder), [f"in{slot}" for slot in range(len(inputs))]
    for name, sides in zip(names, inputs, strict=True):
        run.add(name, "Data", [], sides)
    result = run.add("op", kind, names, pair, attrs=attrs).compare()
    assert result.ops[-1].basis == "operator"
    return result


def arrays(folder, **tensors):
    folder.mkdir()
    for name, values in tensors.items():
        np.save(folder / f"{name}.npy", values)
    return folder


SQUARE = normal(64, 64)


def without_a_graph(folder, net, outputs, x, dumped):
    """The verdicts on a device's dump of only these operators: alone, and with the model."""
    run, device = HandMade(folder / "run"), NpyDevice(folder, net, outputs, x)
    for name, (kind, values) in dumped.items():
        run.add(name, kind, [], (values.astype(np.float16), None))
    (device.reference / "opdiff_manifest.json").unlink()
    compare = partial(opdiff.compare, run.folder / "npu", device.reference)
    return compare().verdict, compare(model=device.model).verdict


SAMPLES = normal(4096, 32)


def in_half(x, weights):
    return np.float16(np.float32(np.float16(x)) @ np.float32(np.float16(weights)))


ROWS = np.float32(np.float16(normal(64, 32)))


class Device(HandMade):
    def __init__(self, folder, **inputs):
        super().__init__(folder)
        self.sides = {}
        for name, values in inputs.items():
            self.compute(name, "Data", [], values.copy)

    def compute(self, name, kind, inputs, function, fault=None, attrs=None):
        with np.errstate(all="ignore"):
            ours, theirs = (function(*(self.sides[x][side] for x in inputs)) for side in (0, 1))
            ours = fault(ours.copy()) if fault else ours
            stored = ours.astype(np.float16) if ours.dtype.kind == "f" else ours
        self.sides[name] = (stored.astype(ours.dtype), theirs)
        return self.add(name, kind, inputs, (stored, theirs), attrs=attrs)


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def setting(where, value):
    def fault(values):
        values.reshape(-1)[where] = value
        return values

    return fault


def gain(factor):
    return lambda values: values * factor


def after_a_tie(tmp_path):
    scores = normal(60, 50)
    scores[0, 7], scores[0, 30] = 5.0, 5.0005  # equal in float16
    run = Device(tmp_path, table=normal(50, 8, seed=1), scores=scores)
    run.compute("pick", "ArgMaxD", ["scores"], lambda x: x.argmax(1))
    return run.compute("rows", "GatherV2", ["table", "pick"], lambda x, i: x[i])
