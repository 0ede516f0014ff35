import csv

import numpy as np
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import parser

from opdiff.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT8
from opdiff.core.errors import OpdiffError
from opdiff.emulation.emulator import Emulator
from opdiff.formats.graphs import read_graph
from opdiff.formats.runs import find_runs
from opdiff.frameworks.onnx_model import OnnxModel
from tests.emulation import networks as n
from tests.support import needs_shared, vendor


@pytest.mark.parametrize("fusion", ["all", "off"])
def test_in_float32_the_compiled_graph_computes_what_onnxruntime_does(fusion):
    emulator = n.demo(FLOAT32, fusion=fusion)
    session = onnxruntime.InferenceSession(emulator.model.proto.SerializeToString())
    assert n.error(n.only(emulator.run().outputs), session.run(None, emulator.inputs)[0]) < 1e-5


@pytest.mark.parametrize("precision", [FLOAT16, BFLOAT16])
def test_every_dumped_output_is_its_reference_with_a_few_roundings(tmp_path, precision):
    n.demo(precision).write_run(tmp_path)
    graph, reference = read_graph(tmp_path / "graph.json"), n.dumped(tmp_path / "reference")
    errors = []
    for name, record in n.dumped(tmp_path / "npu").items():
        for info, tensor in zip(graph.ops[name].outputs, record.outputs.values(), strict=True):
            assert (tensor.dtype, tensor.layout, tensor.shape) == info[:3]
            expected = reference[n.answered(graph.ops[name])].outputs[0].read()
            errors.append(n.error(tensor.read(), expected))
    assert len(errors) > 15
    assert precision.roundoff / 4 < max(errors) < precision.roundoff * 4


def test_convolution_norm_residual_and_relu_become_one_operator():
    op = n.demo().graph.ops["conv3add3relu3"]
    assert op.originals == ("conv3", "bn3", "add3", "relu3")
    assert op.outputs[0].origin == ("relu3", 0)
    assert [info.layout for info in op.input_infos] == ["NC1HWC0", "FRACTAL_Z", "ND", "NC1HWC0"]


def test_a_value_with_a_second_reader_is_not_fused_away():
    def build(net, x):
        conv = net.add("Conv", "conv", x, n.normal(4, 4, 1, 1))
        return net.add("Mul", "mul", net.add("Relu", "relu", conv), conv)

    assert {"conv", "relu"} <= n.emulated(build, n.normal(1, 4, 3, 3)).graph.ops.keys()


def test_spelled_out_layer_norm_and_gelu_are_fused_only_when_asked():
    def build(net, x):
        return n.spelled_gelu(net, n.spelled_layer_norm(net, x))

    fused, basic = (n.emulated(build, n.normal(4, 32), fusion=f) for f in ("all", "basic"))
    assert n.types(fused) == ["Data", "Cast", "LayerNorm", "GeluV2", "Cast", "NetOutput"]
    assert {"Sub", "Pow", "ReduceMeanD", "Erf"} <= set(n.types(basic))


def test_shape_arithmetic_is_folded_and_the_reshape_elided():
    def build(net, x):
        rows = net.add("Gather", "rows", net.add("Shape", "shape", x), np.array([0]))
        shape = net.add("Concat", "concat", rows, np.array([-1]), axis=0)
        return net.add("Exp", "exp", net.add("Reshape", "flat", net.add("Neg", "neg", x), shape))

    emulator = n.emulated(build, n.normal(2, 3, 4))
    ops = emulator.graph.ops
    assert n.types(emulator) == ["Data", "Cast", "Neg", "Exp", "Cast", "NetOutput"]
    assert (ops["neg"].outputs[0].shape, ops["exp"].input_infos[0].shape) == ((2, 3, 4), (2, 12))


@pytest.mark.parametrize(("overflow", "result"), [("saturate", 65504), ("inf", np.inf)])
def test_overflow_follows_the_chip(overflow, result):
    x = n.f32([300, -300, 2])
    emulator = n.emulated(lambda net, x: net.add("Mul", "m", x, n.f32(300)), x, overflow=overflow)
    assert n.only(emulator.run().outputs).tolist() == [result, -result, 600]


def test_weights_are_rounded_but_sums_are_not():
    # 1 + 2**-12 rounds to 1. A float16 accumulator would stop at 2048.
    weights = np.full((4000, 1), 1 + 2.0**-12, np.float32)
    weights[:1000] *= -1
    ones = np.ones((1, 4000), np.float32)
    emulator = n.emulated(lambda net, x: net.add("MatMul", "m", x, weights[::-1]), ones)
    assert n.only(emulator.run().outputs).item() == 2000


@settings(max_examples=25)
@given(st.integers(1, 3), st.integers(1, 5), st.integers(1, 20), st.integers(1, 2))
def test_dumped_filters_unpack_to_the_rounded_weights(
    tmp_path_factory, rank, groups, channels, stride
):
    weights, x = (
        n.normal(2 * groups, channels, *[2] * rank),
        n.normal(1, groups * channels, *[5] * rank),
    )
    attrs = {"group": groups, "strides": [stride] * rank}
    emulator = n.emulated(lambda net, x: net.add("Conv", "conv", x, weights, **attrs), x)
    outcome = emulator.write_dumps(folder := tmp_path_factory.mktemp("npu"))
    stored = n.dumped(folder)[emulator.operator("conv")].inputs[1].read()
    assert np.array_equal(stored.reshape(weights.shape), weights.astype(np.float16))
    assert n.error(n.only(outcome.outputs), n.only(emulator.expected)) < 3e-3


@pytest.mark.parametrize(
    ("attrs", "pads"),
    [
        ({"pads": [1, 2, 3, 4]}, [1, 3, 2, 4]),
        ({"auto_pad": "SAME_UPPER", "strides": [2, 1]}, [0, 1, 1, 1]),
    ],
)
def test_pads_are_top_bottom_left_right(attrs, pads):
    weights = n.normal(1, 1, 3, 3)
    emulator = n.emulated(
        lambda net, x: net.add("Conv", "c", x, weights, **attrs), n.normal(1, 1, 8, 8)
    )
    assert emulator.graph.ops["c"].attrs["pads"] == pads


def test_shapes_that_depend_on_values_follow_the_device(tmp_path):
    proto = parser.parse_model("""<ir_version: 8, opset_import: ["" : 15]>
        g (float[3] x) => (int64[2] s) { y = Neg (x)  i = NonZero (y)  s = Shape (i) }""")
    proto.graph.node[1].name = "where"
    emulator = Emulator(OnnxModel(proto), {"x": n.f32([1, 1e-10, 2])})
    assert emulator.expected["s"].tolist() == [1, 3]
    assert emulator.write_dumps(tmp_path).outputs["s"].tolist() == [1, 2]
    assert n.dumped(tmp_path)["where"].outputs[0].read().tolist() == [[0, 2]]


def test_a_sequence_stays_inside_the_operators_that_read_it():
    def build(net, x):
        return net.add("SequenceAt", "at", net.add("SplitToSequence", "split", x), np.array(1))

    assert n.only(n.emulated(build, n.f32([[1], [2]])).run().outputs).tolist() == [[2]]


def test_dump_modes_and_layers_choose_what_is_written(tmp_path):
    emulator = n.demo()
    emulator.write_dumps(tmp_path / "out", mode="output")
    emulator.write_dumps(tmp_path / "in", mode="input", layers=["image", "pool"])
    assert all(op.outputs and not op.inputs for op in n.dumped(tmp_path / "out").values())
    assert [
        (op.name, len(op.inputs), len(op.outputs)) for op in n.dumped(tmp_path / "in").values()
    ] == [("pool", 1, 0)]
    with pytest.raises(OpdiffError, match="Nearest names: pool"):
        emulator.write_dumps(tmp_path / "bad", layers=["pool1"])


def test_a_second_run_keeps_the_first(tmp_path):
    (tmp_path / "reference").mkdir()
    (tmp_path / "reference" / "mine.txt").write_text("mine")
    for _ in range(2):
        n.demo().write_run(tmp_path)
    assert (len(find_runs(tmp_path / "npu")), len(list(tmp_path.glob("npu*")))) == (1, 2)
    assert [path.read_text() for path in tmp_path.glob("*/mine.txt")] == ["mine"]


def test_int8_layers_sum_whole_numbers_exactly(tmp_path):
    emulator = n.demo(int8=True, fusion="off")
    outcome = emulator.write_run(tmp_path)
    layer = n.dumped(tmp_path / "npu")["fc"]
    assert [tensor.dtype for tensor in layer.inputs.values()] == [INT8, INT8]
    x, weights = (tensor.read().astype(int) for tensor in layer.inputs.values())
    centred = x - emulator.graph.ops["fc.quant"].attrs["offset"]
    assert np.array_equal(layer.outputs[0].read(), centred @ weights)
    assert 1e-3 < n.error(n.only(outcome.outputs), n.only(emulator.expected)) < 0.05
    assert read_graph(tmp_path / "quant.json").ops["conv1.dequant"].outputs[0].origin == ("bn1", 0)


def vendor_cosines(folder, reference, *flags):
    out = folder / "vendor"
    actual = find_runs(folder / "npu")[0]
    vendor(
        "compare", "-m", actual, "-g", reference, "-f", folder / "graph.json", "-out", out, *flags
    )
    with next(out.glob("result_*.csv")).open() as file:
        return {row["TensorIndex"]: float(row["CosineSimilarity"]) for row in csv.DictReader(file)}


@needs_shared
def test_the_vendor_tool_matches_every_output_with_its_reference(tmp_path):
    emulator = n.demo()
    emulator.write_run(tmp_path)
    cosines = vendor_cosines(tmp_path, tmp_path / "reference")
    ops = [op for op in emulator.graph.ops.values() if op.outputs and op.type != "Const"]
    assert [op.name for op in ops if not cosines[f"{op.name}:output:0"] > 0.9999] == []


@needs_shared
@pytest.mark.parametrize("reference", ["reference", "quantised_reference"])
def test_the_vendor_tool_reads_an_int8_run(tmp_path, reference):
    n.demo(int8=True).write_run(tmp_path)
    rules = ["-q", tmp_path / "quant.json"] if reference == "reference" else []
    cosines = vendor_cosines(tmp_path, tmp_path / reference, *rules)
    for op in ("conv1conv1.dequantrelu1", "conv4conv4.dequantrelu4", "scores"):
        assert cosines[f"{op}:output:0"] > 0.999


@needs_shared
def test_the_vendor_tool_compares_fusion_on_with_fusion_off(tmp_path):
    n.demo().write_run(tmp_path)
    n.demo(fusion="off").write_run(off := tmp_path / "off")
    cosines = vendor_cosines(tmp_path, find_runs(off / "npu")[0], "-cf", off / "graph.json")
    for op in ("conv1relu1", "conv3add3relu3", "fc", "scores"):
        assert cosines[f"{op}:output:0"] > 0.9999
