"""Each equivalent graph equals its node on the reference, for inputs that it was not made from."""

import numpy as np
import onnx
import pytest

from opdiff.emulation.trace import evaluate
from opdiff.remedies.equivalents.likeness import is_alike
from opdiff.remedies.equivalents.rewriting import (
    FOR_KERNELS,
    FOR_RANGES,
    Means,
    equivalents,
    rewritten,
)
from opdiff.remedies.equivalents.specimen import Specimen
from tests.remedies.models import chain, normal, result, rms_norm

SHAPE = (2, 4, 7, 10)
WINDOW = {"kernel_shape": [3, 3], "strides": [2, 2]}
WEIGHT, GAINS = normal(1, 4, 4, 3, 3), normal(2, 4)
TWICE = ["", [1.0, 1.0, 2.0, 1.5]]
# The means that must be offered; the node's type, operands and attributes; and the opset.
CASES = [
    ("matrices matrix", "Resize", TWICE, {"mode": "cubic", "exclude_outside": 1}, 13),
    ("matrices index_map", "Resize", TWICE, {"nearest_mode": "ceil"}, 13),
    ("separate_pad matrices sliced_windows", "AveragePool", [], WINDOW | {"ceil_mode": 1}, 13),
    ("separate_pad", "AveragePool", [], WINDOW | {"auto_pad": "SAME_LOWER"}, 10),
    ("stated_pads separate_pad sliced_windows", "MaxPool", [], WINDOW | {"ceil_mode": 1}, 13),
    ("sliced_windows", "MaxPool", [], WINDOW | {"dilations": [2, 2], "pads": [1, 0, 1, 1]}, 13),
    ("stated_pads separate_pad", "Conv", [WEIGHT], {"auto_pad": "SAME_LOWER", **WINDOW}, 13),
    ("cropped", "ConvTranspose", [WEIGHT, GAINS], WINDOW | {"auto_pad": "SAME_UPPER"}, 13),
    (
        "cropped",
        "ConvTranspose",
        [WEIGHT],
        WINDOW | {"pads": [0, 1, 1, 0], "output_padding": [1, 1]},
        13,
    ),
    ("index_map", "Pad", [[0, 0, -1, 2, 0, 0, 3, 0], -2.5], {}, 13),
    ("index_map", "DepthToSpace", [], {"blocksize": 2, "mode": "CRD"}, 13),
    ("index_map", "Trilu", [1], {}, 14),
    ("matrices", "CumSum", [-2], {"reverse": 1, "exclusive": 1}, 13),
    ("formula function_body", "Softplus", [], {}, 13),
    ("formula", "Mish", [], {}, 18),
    ("formula", "Sigmoid", [], {}, 13),
    ("formula fenced", "Tanh", [], {}, 13),
    ("formula function_body", "Selu", [], {"alpha": 1.2}, 13),
    ("formula", "Celu", [], {"alpha": 2.0}, 13),
    ("function_body", "Shrink", [], {"bias": 0.3}, 13),
    ("function_body", "HardSigmoid", [], {"alpha": 0.3}, 11),
    ("function_body", "Gelu", [], {"approximate": "tanh"}, 20),
    ("function_body", "ReduceL2", [], {"axes": [-1], "keepdims": 0}, 13),
    ("function_body", "LayerNormalization", [normal(3, 10)], {}, 17),
    ("formula", "ReduceLogSumExp", [], {"axes": [1, -1], "keepdims": 0}, 13),
    ("formula", "ReduceLogSumExp", [[2]], {}, 18),
    ("formula next_version stated", "Softmax", [], {}, 11),
    ("formula function_body axis_last", "LogSoftmax", [], {"axis": 1}, 13),
    ("formula", "Round", [], {}, 13),
    ("formula", "Mod", [-2.5], {"fmod": 1}, 13),
    ("formula", "Pow", [3.0], {}, 13),
    ("formula", "ArgMax", [], {"axis": 2, "select_last_index": 1}, 13),
    ("formula", "ArgMin", [], {"axis": -1, "keepdims": 0}, 13),
    ("formula", "InstanceNormalization", [GAINS, GAINS], {}, 13),
    ("formula", "BatchNormalization", [GAINS, GAINS, GAINS, GAINS**2], {}, 13),
    ("formula", "LpNormalization", [], {"p": 1}, 13),
    ("formula", "LRN", [], {"size": 3, "alpha": 0.5}, 13),
    ("formula", "ReduceMin", [], {"axes": [1]}, 13),
    ("formula", "Cast", [], {"to": 6}, 13),
]


def halves(seed, shape):
    """Some are ties, and some lie just between two whole numbers."""
    x = 3 * normal(seed, *shape)
    return np.where(normal(seed + 1, *shape) > 0, x, np.round(2 * x) / 2)


def around(kind, operands, attributes, opset=13, shape=SHAPE):
    steps = [("before", "Neg", [], {}), ("it", kind, operands, attributes)]
    return chain([*steps, ("after", "Cast", [], {"to": 1})], shape, opset)


def offered(model, x, name="it", table=FOR_KERNELS):
    return {each.means: each for each in equivalents(Specimen(model, {"x": x}.get), name, table)}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[1])
def test_a_rewritten_model_gives_the_same_results_and_keeps_its_names(case):
    model = around(*case[1:], shape=("batch", *SHAPE[1:]))
    before = model.proto.SerializeToString()
    found = offered(model, halves(0, SHAPE))
    assert set(case[0].split()) <= found.keys()
    for rewrite in found.values():
        new = rewritten(model, [rewrite])
        onnx.checker.check_model(new.proto, full_check=True)
        assert new.proto.graph.input == model.proto.graph.input
        assert new.proto.graph.output == model.proto.graph.output
        assert new.by_name.keys() & model.by_name.keys() == {"before", "after"}
        for batch in (1, 3):
            x = halves(10 * batch, (batch, *SHAPE[1:]))
            np.testing.assert_allclose(
                result(new, x), result(model, x), 1e-4, 1e-4, True, rewrite.means
            )
    assert model.proto.SerializeToString() == before


@pytest.mark.parametrize("case", CASES[:13], ids=lambda case: case[1])
def test_no_graph_for_one_shape_is_offered_where_the_axes_are_dynamic(case):
    model = around(*case[1:], shape=(2, 4, "height", "width"))
    for rewrite in offered(model, halves(0, SHAPE)).values():
        assert rewrite.shape.endswith("?,?") or not rewrite.shape
        for seed, lengths in enumerate([(8, 9), (11, 6), (6, 13)]):
            x = halves(seed, (2, 4, *lengths))
            ours = result(rewritten(model, [rewrite]), x)
            np.testing.assert_allclose(ours, result(model, x), 1e-4, 1e-4, True, rewrite.means)


def test_a_graph_for_one_shape_says_so():
    found = offered(around(*CASES[0][1:]), normal(0, *SHAPE))
    assert "[?,?,7,10]" in found["matrices"].words
    assert "shape" not in found["fenced"].words


def test_shapes_that_a_file_states_for_inner_tensors_do_not_make_an_axis_fixed():
    model = around(*CASES[0][1:])
    model.proto.graph.input[0].type.tensor_type.shape.dim[3].dim_param = "width"
    assert "matrices" not in offered(model, normal(0, *SHAPE))


@pytest.mark.parametrize("seed", range(4))
def test_integer_remainders_and_quotients_keep_their_signs(seed):
    for kind in ("Mod", "Div"):
        divisor = np.int32([3, -4][seed % 2])
        steps = [("whole", "Cast", [], {"to": 6}), ("it", kind, [divisor], {})]
        model = chain([*steps, ("after", "Cast", [], {"to": 1})], [50])
        new = rewritten(model, [offered(model, 9 * normal(9, 50))["formula"]])
        x = 20 * normal(seed, 50)
        np.testing.assert_array_equal(result(new, x), result(model, x))


def test_a_formula_is_offered_where_most_results_are_nearly_zero():
    assert "formula" in offered(around("Softplus", [], {}), 90 * normal(0, *SHAPE) + 30)


def test_a_formula_keeps_a_tail_that_a_later_node_reads():
    model = chain([("it", "Softplus", [], {}), ("log", "Log", [], {})], SHAPE)
    x = 10 * normal(0, *SHAPE)
    found = offered(model, x)
    np.testing.assert_allclose(
        result(rewritten(model, [found["formula"]]), x), result(model, x), 1e-4, 1e-5
    )
    assert "function_body" not in found  # log(exp(x) + 1) is 0 there, and its Log is -inf


def test_a_graph_that_only_fits_the_sample_is_refused():
    table = [Means("formula", lambda sketch: sketch.add("Identity", sketch.x))]
    assert not offered(around("Relu", [], {}), -abs(normal(0, *SHAPE)), table=table)


def peak(model, x):
    return max(abs(y).max() for _, made in evaluate(model, {"x": x}) for y in made.values())


def test_a_scale_is_carried_until_the_values_are_small_again():
    model = rms_norm()
    rewrite = offered(model, normal(0, 4, 16), "square", FOR_RANGES)["scaled"]
    assert rewrite.replaced == ("square", "mean", "eps", "root")
    new, x = rewritten(model, [rewrite]), normal(5, 9, 16)
    assert peak(new, x) < 65504 < peak(model, x)
    np.testing.assert_allclose(result(new, x), result(model, x), atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "operands", "attributes"),
    [("ReduceMean", [], {"axes": [1]}), ("LayerNormalization", [normal(0, 512)], {})],
)
def test_a_sum_inside_an_operator_is_scaled(kind, operands, attributes):
    model, x = around(kind, operands, attributes, 17, (2, 512)), 300 + 99 * normal(0, 2, 512)
    new = rewritten(model, [offered(model, x, table=FOR_RANGES)["scaled"]])
    np.testing.assert_allclose(result(new, x[::-1] / 9), result(model, x[::-1] / 9), 1e-4, 1e-5)
    assert "scaled" not in offered(model, x / 1000, table=FOR_RANGES)


def test_a_factor_that_float16_lacks_is_split():
    model = around("Mul", [1e-7], {})
    rewrite = offered(model, normal(0, *SHAPE), table=FOR_RANGES)["split_factor"]
    assert all(6.2e-5 < x < 1 for x in rewrite.constants.values())


def test_a_mask_is_clipped_only_if_the_outputs_stay_the_same():
    steps = [("it", "Add", [np.float32([0, -1e9, 0])], {}), ("soft", "Softmax", [], {})]
    rewrite = offered(chain(steps, [2, 3]), normal(0, 2, 3), table=FOR_RANGES)["clipped"]
    assert [x.tolist() for x in rewrite.constants.values()] == [[0, -32752, 0]]
    assert "clipped" not in offered(chain(steps[:1], [2, 3]), normal(0, 2, 3), table=FOR_RANGES)


def test_one_wrong_element_is_unlike_even_beside_a_huge_one():
    x = np.float32([1, 1, 1, -1e9])
    assert is_alike(x + np.float32([1.5e-4, 0, 0, 0]), x)
    assert not is_alike(x + np.float32([3e-4, 0, 0, 0]), x)


@pytest.mark.parametrize("large", [1, -1e9])
def test_small_values_count_beside_a_few_large_ones(large):
    x = np.float32([1e-6, 2e-6, 3e-6, large])
    assert not is_alike(x * np.float32([0, 1, 1, 1]), x)
