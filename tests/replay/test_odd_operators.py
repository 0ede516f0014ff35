"""Whatever attributes, shapes and dtypes an operator has, it is judged or declined."""

import itertools
import random
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pytest

from opdiff.core import boxes
from opdiff.core.graph import Op
from opdiff.core.messages import Message
from opdiff.core.tensor import Tensor
from opdiff.core.view import View
from opdiff.replay.floor import Arithmetic
from opdiff.replay.own_error import Question, examine
from opdiff.replay.protocol import Declined, Dumped, Site
from opdiff.replay.runners.compiled import attributes
from opdiff.replay.runners.pytorch.formulas import Key, LayerCall, Reader
from opdiff.replay.sources.compiled.backend import Compiled
from opdiff.replay.sources.recorded.candidates import candidates
from opdiff.replay.variants.search import matches
from tests.replay.cases import INDICES, VALUES

ODD = [
    *(None, True, 0, 1, -1, 2, 3, -7, 300, 2**40, -(2**63), 2**70, 0.0, -0.5, 1e300),
    *(np.nan, np.inf),
    *("", "SAME", "NHWC", "wrap", b"\xff", {"a": 1}, [], [0], [1, 1], [0, 0], [-1, 2], [1.5, 2]),
    *(["a"], [None], [1, 2, 3], [0] * 4, [1] * 4, [-1] * 4, [9] * 4, [2**40] * 4, [2**62] * 2),
    *([1] * 8, [[1, 2], [3]], [[1, 1]] * 4, [[]]),
]  # fmt: skip
NAMES = [*attributes._KINDS, "data_format", "padding", "global_pooling", "sorted", "sources"]
FUSED = ["Add", "Relu", "Mul", "ReduceMean", "Sub", "Pow", "Clip", "PRelu", "Sigmoid", "Neg", ""]


def odd_array(x, chance):
    shape, how = list(x.shape), chance.randrange(6)
    if how == 0:
        return x.astype(chance.choice(["f2", "f8", "i1", "u1", "i8", "u8", "?", "c8"]))
    if how == 1:
        return (x * chance.choice([0.0, -1.0, 1e3, np.nan])).astype(x.dtype)
    if how == 2:
        shape.insert(chance.randint(0, len(shape)), chance.choice([1, 2]))
    elif how == 3:
        shape = chance.sample(shape, chance.randint(0, len(shape)))
    elif shape:
        shape[chance.randrange(len(shape))] = chance.choice([0, 1, 2, 5, 16])
    return np.resize(x, shape)


def odd_site(case, chance):
    attrs = case.stated | (case.guessable if chance.random() < 0.6 else {})
    arrays, fused = [case.result, *case.inputs], ()
    for _ in range(chance.choice([1, 1, 2, 3])):
        how, at = chance.randrange(10), chance.randrange(len(arrays))
        if how < 3:
            attrs[chance.choice([*attrs] if attrs and how else NAMES)] = chance.choice(ODD)
        elif how < 7 and arrays[at] is not None:
            arrays[at] = odd_array(arrays[at], chance)
        elif how == 7:
            arrays.append(arrays[at])
        elif how == 8 and at:
            arrays[at : at + 1] = chance.choice([[], [None]])
        else:
            fused = (case.type, *chance.sample(FUSED, chance.randint(1, 2)))
    views = [None if x is None else View.of(np.array(x)) for x in arrays]
    result, *inputs = (x and Dumped(x, x, None) for x in views)
    names = tuple(map(str, range(len(fused))))
    op = Op("op", case.type, attrs=attrs, originals=names, original_types=fused)
    return Site(op, case.slot, result, inputs, {})


def answer_to(site):
    centre = (0,) * len(site.result.actual.shape)
    return examine(Question(site, Arithmetic(2.0**-11), centre), [Compiled()])


@pytest.mark.filterwarnings("ignore")
def test_an_odd_operator_is_judged_or_declined():
    chance = random.Random(0)
    answers = [answer_to(odd_site(case, chance)) for case in (VALUES + INDICES) * 8]
    reasons = [x.code for x in answers if isinstance(x, Message)]
    assert len(answers) / 10 < len(reasons) < len(answers) * 0.9
    assert {"declined.attribute", "declined.shapes", "declined.input"} <= set(reasons)


def search_noise(program):
    """Tries every variant, as none of them gives noise."""
    noise = View.of(np.random.default_rng(0).normal(9, 9, program.shape).astype("f4"))
    with np.errstate(all="ignore"):
        return list(matches(program, noise, Arithmetic(2.0**-11), (0,) * len(program.shape)))


@pytest.mark.filterwarnings("ignore")
def test_each_variant_of_an_odd_operator_is_computed_or_declined():
    chance, searched = random.Random(1), 0
    for case in VALUES:
        with suppress(Declined):
            for program in itertools.islice(Compiled().replays(odd_site(case, chance)), 2):
                search_noise(program)
                searched += 1
    assert searched > len(VALUES) / 2


IMAGE, CHANNELS = (
    (2, 4, 6, 6),
    dict.fromkeys(("weight", "bias", "running_mean", "running_var"), (4,)),
)
LAYERS = [
    ((2, 3, 4), (2, 3, 5), {"weight": (5, 4), "bias": (5,)}, {}),
    ((2, 3), (2, 3, 5), {"weight": (7, 5)}, {"padding_idx": 0}),
    (IMAGE, (2, 8, 3, 3), {"weight": (8, 2, 3, 3), "bias": (8,)}, {"stride": 2, "padding": 1}),
    (IMAGE, (2, 4, 3, 3), {}, {"kernel_size": 2, "stride": 2, "dilation": 1}),
    (IMAGE, IMAGE, CHANNELS, {"eps": 1e-5}),
    (IMAGE, IMAGE, {"weight": (4,), "bias": (4,)}, {"num_groups": 2}),
    ((2, 3, 4), (2, 3, 4), {"weight": (4,), "bias": (4,)}, {"eps": 1e-5}),
    ((2, 4), (2, 4), {}, {}),
]


def odd_layer_outcomes(layer, chance):
    """Whether each formula of each candidate ran, on a run that may not be the candidates'."""
    x, y, roles, attrs = layer
    arrays = {k: np.ones(n, "f4") for k, n in {"x": x, "y": y, "gradient": y, **roles}.items()}
    arrays["x"] = arrays["x"].astype("i8" if "padding_idx" in attrs else "f4")
    sound, name = dict(arrays), chance.choice([*arrays, *attrs])
    if name in attrs:
        attrs = attrs | {name: chance.choice(ODD)}
    else:
        arrays[name] = odd_array(arrays[name], chance)
    tensors = {k: Tensor.of(np.array(v)) for k, v in chance.choice([sound, arrays]).items()}
    read = Reader.of(
        SimpleNamespace(find=lambda k: SimpleNamespace(outputs={0: Tensor.of(np.array(arrays[k]))}))
    )
    for each in candidates(tensors["x"], tensors["y"], {k: tensors[k] for k in roles}, attrs):
        call = LayerCall(each, Key("x"), {k: Key(k) for k in roles}, Key("gradient"))
        for of, like in {None: "y", "input": "x", **{k: k for k in roles}}.items():
            try:
                yield call.formula(of).compute(read, boxes.whole(arrays[like].shape)) is not None
            except Declined:
                yield False


@pytest.mark.filterwarnings("ignore")
def test_an_odd_recorded_layer_is_computed_or_declined():
    chance = random.Random(0)
    assert {x for layer in LAYERS * 60 for x in odd_layer_outcomes(layer, chance)} == {True, False}


@pytest.mark.parametrize("layer", LAYERS)
def test_no_variant_of_a_recorded_layer_gives_noise(layer):
    x, y, roles, attrs = layer
    shapes, chance = {"x": x, "y": y, "gradient": y, **roles}, np.random.default_rng(0)
    arrays = {k: chance.uniform(1, 5, n).astype("f4") for k, n in shapes.items()}
    arrays["x"] = arrays["x"].astype("i8" if "padding_idx" in attrs else "f4")
    tensors = {k: Tensor.of(v) for k, v in arrays.items()}
    run = SimpleNamespace(find=lambda k: SimpleNamespace(outputs={0: tensors[k]}))
    for each in candidates(tensors["x"], tensors["y"], {k: tensors[k] for k in roles}, attrs):
        call = LayerCall(each, Key("x"), {k: Key(k) for k in roles}, Key("gradient"))
        for of, like in {None: "y", "input": "x", **{k: k for k in roles}}.items():
            assert not search_noise(call.formula(of).program(Key("out"), shapes[like], run, run))
