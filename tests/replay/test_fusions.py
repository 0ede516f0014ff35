"""Fused operators as ATC leaves them: no attributes, and a mere list of the nodes that went in."""

import itertools

import pytest

from opdiff.core import boxes
from opdiff.core.graph import Op
from opdiff.core.view import View
from opdiff.replay.protocol import Dumped, Site
from opdiff.replay.sources.compiled.backend import Compiled
from tests.replay.cases import ROW, X, Y, cases, drawn, torch
from tests.replay.test_compiled import is_answer, is_right

F, W, A, B = torch.nn.functional, drawn(4, 4, 3, 3) / 4, drawn(7, 5), drawn(7, 8, seed=1)
BIAS, HALF, THIRD = ROW[:4], torch.tensor(0.5), torch.tensor(0.3)
CONV = F.conv2d(X, W, BIAS, 1, 1)
FUSIONS = [
    ("Conv2D", "Conv BatchNormalization Add Relu", [X, W, BIAS, Y], (CONV + Y).relu()),
    ("Conv2D", "Conv Relu Add", [X, W, BIAS, Y], CONV.relu() + Y),
    ("Conv2D", "Conv Sigmoid Mul", [X, W, BIAS], F.silu(CONV)),
    ("Conv2D", "Convolution BatchNorm Scale ReLU", [X, W, BIAS], F.leaky_relu(CONV, 0.1)),
    ("Conv2D", "Pad Conv Clip", [X, W, BIAS], F.relu6(F.conv2d(X, W, BIAS, 2, 1))),
    ("Conv2D", "Conv PRelu", [X, W, BIAS, ROW[4:]], F.prelu(CONV, ROW[4:])),
    ("MatMulV2", "Transpose MatMul Add Tanh", [A, B, ROW], (A.T @ B + ROW).tanh()),
    ("MatMulV2", "MatMul Sub", [A, B, ROW], ROW - A.T @ B),
    ("Abs", "Abs Mul Mul Add", [X, HALF, X, THIRD], HALF * X + THIRD * X.abs()),
    ("RealDiv", "Div Mul Add Sqrt", [X.abs(), HALF, THIRD, HALF], (X.abs() * 0.6 + 0.5).sqrt()),
    ("Sigmoid", "Sigmoid Mul", [X], F.silu(X)),
    ("Cast", "Cast Mul", [X, HALF], X / 2),
    ("Sub", "Sub Mul ReduceMean", [X, Y], ((X - Y) ** 2).mean(2)),
    ("Square", "Square Mean Add Rsqrt", [X, HALF], ((X * X).mean(3, True) + 0.5).rsqrt()),
    ("ReduceSumD", "ReduceSum Log", [X.abs()], X.abs().sum(1).log()),
    ("MaxPool", "MaxPool Relu", [X], F.max_pool2d(X, 2).relu()),
]


def answer(kind, inputs, result, **known):
    (case,) = cases(kind, inputs, result)
    result, *inputs = (Dumped(View.of(x.copy()), None, None) for x in (case.result, *case.inputs))
    replays = Compiled().replays(Site(Op("op", kind, **known), 0, result, inputs, {}))
    return case, next((replay for replay in replays if is_answer(replay, case)), None)


@pytest.mark.parametrize(
    ("kind", "types", "inputs", "result"), FUSIONS, ids=[x[1] for x in FUSIONS]
)
def test_the_originals_types_tell_what_a_fusion_computes(kind, types, inputs, result):
    names = tuple(map(str, range(len(types.split()))))
    case, replay = answer(
        kind, inputs, result, originals=names, original_types=tuple(types.split())
    )
    assert is_right(replay, case, tuple(slice(min(1, n - 1), n) for n in result.shape))


@pytest.mark.parametrize("fusion", [FUSIONS[k] for k in (0, 2, 4, 10)], ids=lambda x: x[1])
def test_a_usual_fusion_needs_no_types(fusion):
    assert answer(fusion[0], *fusion[2:], originals=("a", "b"))[1].is_guess


def test_a_node_that_we_cannot_compute_is_not_passed_over_as_known():
    known = {"originals": ("a", "b"), "original_types": ("MatMul", "Custom")}
    assert answer("MatMulV2", [A, B], A.T @ B, **known)[1].is_guess


@pytest.mark.parametrize("is_transposed", [False, True])
def test_every_place_of_a_sparse_convolution_replays_alone(is_transposed):
    """Some windows lie wholly in the padding, and some results have no input at all."""
    x, weights = X[:1, :, :3, :3], W[..., :2, :2]
    result = (
        F.conv_transpose2d(x, weights, None, 4, 1)
        if is_transposed
        else F.conv2d(x, weights, None, 2, 4)
    )
    attrs = {"strides": [4 if is_transposed else 2] * 2, "pads": [1 if is_transposed else 4] * 4}
    kind = "Deconvolution" if is_transposed else "Conv2D"
    case, replay = answer(kind, [x, weights], result, attrs=attrs | {"data_format": "NCHW"})
    for y, z in itertools.product(*map(range, result.shape[2:])):
        assert is_right(
            replay, case, (*boxes.whole(result.shape[:2]), slice(y, y + 1), slice(z, z + 1))
        )
