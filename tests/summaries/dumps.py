"""Statistics dumps in msprobe's form, of a small network that runs in NumPy."""

import json
from collections import Counter
from itertools import product

import numpy as np

from opdiff.api.compare import compare


def leaf(value):
    if not isinstance(value, np.ndarray):
        return {"type": type(value).__name__, "value": value}
    wide = value.astype("f8")
    with np.errstate(all="ignore"):
        figures = wide.max(), wide.min(), wide.mean(), np.linalg.norm(wide)
    described = {"type": "torch.Tensor", "dtype": f"torch.{value.dtype}", "shape": value.shape}
    return described | dict(zip(("Max", "Min", "Mean", "Norm"), figures, strict=True))


class Dump:
    def __init__(self, folder=None):
        """With the rank's `folder`, tensors are saved too."""
        self._files = folder and folder / "dump_tensor_data"
        self.data, self.parents, self.open, self._numbers = {}, {}, [None], Counter()

    def module(self, path, kind, work, *inputs):
        name = f"Module.{path}.{kind}.forward.{self._number(path)}"
        self.open.append(name)
        result = work(*inputs)
        return self._add(self.open.pop(), inputs, result)

    def function(self, api, result, *inputs):
        return self._add(f"{api}.{self._number(api)}.forward", inputs, result)

    def write(self, root, step=0, rank=0):
        (folder := root / f"step{step}" / f"rank{rank}").mkdir(parents=True, exist_ok=True)
        head = {"task": "statistics", "level": "mix", "dump_data_dir": None}
        (folder / "dump.json").write_text(json.dumps(head | {"data": self.data}, indent=1))
        (folder / "construct.json").write_text(json.dumps(self.parents))
        return root

    def _number(self, key):
        self._numbers[key] += 1
        return self._numbers[key] - 1

    def _leaf(self, value):
        if not self._files:
            return leaf(value)
        self._files.mkdir(parents=True, exist_ok=True)
        np.save(self._files / (file := f"{self._number('file')}.npy"), value)
        return leaf(value) | {"data_name": file}

    def _add(self, name, inputs, result):
        given = [*map(self._leaf, inputs)]
        self.data[name] = {"input_args": given, "input_kwargs": {}, "output": [self._leaf(result)]}
        self.parents[name] = self.open[-1]
        return result


def network(prefix="", first="fc1", blocks=3, noise=0, between=None, inside=None, extra=0):
    """`between` and `inside` change the last but one block: between its layers, or in the first."""
    dump, weights, rounding = Dump(), np.random.default_rng(0), np.random.default_rng(noise)

    def linear(x, change=None):
        y = x @ weights.normal(size=(32, 32)) / 8
        y *= 1 + 1e-6 * rounding.normal(size=y.shape)
        return (change(y) if change else y).astype("f4")

    def block(number, x):
        path, is_changed = f"{prefix}layers.{number}", number == blocks - 2
        y = dump.module(f"{path}.{first}", "Linear", lambda x: linear(x, is_changed and inside), x)
        y = between(y).astype("f4") if between and is_changed else np.tanh(y)
        for _ in range(extra * is_changed):
            dump.function("Tensor.__mul__", 7 * x, 3.5 * x, 2.0)
        y = dump.function("Tensor.__mul__", 2 * y, y, 2.0)
        return dump.module(f"{path}.fc2", "Linear", linear, y)

    x = weights.normal(size=(2, 8, 32)).astype("f4")
    for n in range(blocks):
        x = dump.module(f"{prefix}layers.{n}", "Block", lambda x, n=n: block(n, x), x)
    return dump


def layers(changes, phase="forward", peak=5, rows=100):
    """30 layers in bfloat16, whose results have norms near 100. `changes` holds factors."""
    dump = Dump()
    for place, (n, part) in enumerate(product(range(30), ("up", "down"))):
        figures = {"Max": peak, "Min": -4, "Mean": 0, "Norm": 100}
        factors = changes.get((n, part), {})
        result = {key: x * factors.get(key, 1) * (1 + place / 1e4) for key, x in figures.items()}
        result |= {
            "type": "torch.Tensor",
            "dtype": "torch.bfloat16",
            "shape": [rows, 10_000 // rows],
        }
        dump.data[f"Module.layers.{n}.{part}.Linear.{phase}.0"] = {"output": [result]}
    return dump


def compared(folder, actual, reference, **options):
    return compare(actual.write(folder / "a"), reference.write(folder / "g"), **options)


def one_call(*inputs, api="Functional.f", result=None):
    dump, x = Dump(), np.linspace(-1, 2, 64, dtype="f4").reshape(8, 8)
    dump.function(api, x if result is None else result, x, *inputs)
    return dump


def blamed(result):
    return [(each.op, each.cause) for each in result.culprits]
