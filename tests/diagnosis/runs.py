"""Small runs on disk, emulated from ONNX or written by hand."""

import numpy as np
import onnx

import opdiff
from opdiff.core.dtypes import BY_NAME
from opdiff.core.graph import Graph, Op, Port, TensorInfo
from opdiff.core.tensor import Tensor
from opdiff.emulation import demo_network
from opdiff.emulation.emulator import Emulator
from opdiff.formats.graphs import write_graph
from opdiff.formats.names import dump_name, reference_name
from opdiff.formats.v2 import write_dump
from opdiff.frameworks.onnx_model import OnnxModel

TIME = 1_700_000_000_000_000


def normal(*shape, seed=0, scale=1.0, mean=0.0):
    return np.random.default_rng(seed).normal(mean, scale, shape).astype(np.float32)


def demo_emulator(**options):
    return Emulator(demo_network.network(), {demo_network.INPUT: demo_network.picture()}, **options)


def emulator_of(net, outputs, opset=17, **inputs):
    """An emulator of a Builder's nodes. Options start with an underscore."""
    options = {key[1:]: inputs.pop(key) for key in list(inputs) if key.startswith("_")}
    return Emulator(OnnxModel(model_of(net, outputs, inputs, opset)), inputs, **options)


def compared(folder, model=False, graph=True, **options):
    return opdiff.compare(
        folder / "npu",
        folder / "reference",
        folder / "graph.json" if graph else None,
        model=folder / "model.onnx" if model else None,
        **options,
    )


def blamed(result):
    return [(culprit.op, culprit.cause) for culprit in result.culprits]


def edit_reference(folder, name, change):
    (path,) = (folder / "reference").glob(f"{name}.0.*.npy")
    np.save(path, change(np.load(path)))


class HandMade:
    """A run whose every tensor is given, for what the emulator does not do."""

    def __init__(self, folder):
        self.folder, self.ops, self.values = folder, {}, {}
        (folder / "npu").mkdir(parents=True)
        (folder / "reference").mkdir()

    def add(self, name, kind, inputs, *pairs, attrs=None, dumped=True, with_inputs=True):
        """Each pair is an output's actual and reference values."""
        number = len(self.ops)
        ports = tuple(Port(x, 0) if isinstance(x, str) else Port(*x) for x in inputs)
        infos = []
        for slot, (actual, reference) in enumerate(pairs):
            actual = np.asarray(actual)
            self.values[name, slot] = Tensor.of(actual)._replace(origin_shape=actual.shape)
            infos.append(TensorInfo(BY_NAME[actual.dtype.name], "ND", actual.shape))
            if reference is not None:
                np.save(self.folder / "reference" / reference_name(name, slot, TIME), reference)
        self.ops[name] = Op(name, kind, number, ports, tuple(infos), attrs=attrs or {})
        if dumped:
            outputs = [self.values[name, slot] for slot in range(len(pairs))]
            path = self.folder / "npu" / dump_name(kind, name, number, TIME + number)
            copies = [self.values[port] for port in ports if with_inputs]
            write_dump(path, name, copies, outputs)
        return self

    def compare(self, **options):
        write_graph(Graph("net", self.ops), self.folder / "graph.json")
        return compared(self.folder, **options)


def half(values):
    """A tensor that the device rounded, and its reference."""
    return np.asarray(values, np.float16), np.asarray(values, np.float32)


class NpyDevice:
    """A folder of .npy files, beside a capture of a Builder's nodes on the input `x`."""

    def __init__(self, root, net, outputs, x):
        self.folder, self.reference, self.model = root / "npu", root / "cpu", root / "model.onnx"
        self.folder.mkdir(parents=True)
        onnx.save(model_of(net, outputs, {"x": x}), self.model)
        opdiff.capture(self.model, self.reference, inputs={"x": x})
        self.save("x", x)

    def save(self, name, *outputs):
        for slot, values in enumerate(outputs):
            np.save(self.folder / reference_name(name, slot, TIME), values)
        return self

    def compare(self, **options):
        return opdiff.compare(self.folder, self.reference, jobs=1, **options)


def model_of(net, outputs, inputs, opset=17):
    model = net.model("net", {name: x.shape for name, x in inputs.items()}, {}, opset)
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
    return model
