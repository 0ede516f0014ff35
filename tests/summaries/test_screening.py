"""Leaving the plainly sound calls of a long dump out changes no answer."""

import numpy as np
import pytest

from opdiff.pairing.calls import planning
from tests.summaries.dumps import Dump, blamed, compared

NOISE = {"float64": 1e-12, "float32": 1e-6, "float16": 1e-3, "bfloat16": 6e-3}
PARTS = ("norm", "up", "act", "down")


def random_sides(seed):
    """A chain of calls, forward and perhaps backward, with noise and up to two faults."""
    random = np.random.default_rng(seed)
    dtype, depth = random.choice(list(NOISE)), random.integers(8, 30)
    rows = int(random.choice([2, 16, 512]))
    calls = [(n, part, "forward") for n in range(depth) for part in PARTS]
    calls += [(n, part, "backward") for n, part, _ in calls[::-1] if seed % 2]
    faults = set(random.choice(len(calls), random.integers(3)))
    noise, lasting = NOISE[dtype] * 10 ** random.uniform(-1, 1.3), np.ones(4)
    sides, before = (Dump(), Dump()), [[], []]
    for place, (n, part, phase) in enumerate(calls):
        true = np.array([5, -4, 0.1, 200]) * random.uniform(0.5, 2, 4)
        factors = lasting * (1 + noise * random.normal(size=4) * [1, 1, 1, 0.2])
        if place in faults:
            size = random.choice([-1, 1]) * 10 ** random.uniform(-3, -0.3)
            change = 1 + size * random.choice([[1, 1, 1, 1], [1, 0, 0, 0], [0, 0, 0, 1]])
            factors, lasting = factors * change, lasting * change ** random.integers(2)
        for side, figures in enumerate((true * factors, true)):
            result = dict(zip(("Max", "Min", "Mean", "Norm"), figures, strict=True))
            result |= {"type": "torch.Tensor", "dtype": f"torch.{dtype}"}
            result |= {"shape": [rows, 16384 // rows]}
            name = f"Module.layers.{n}.{part}.Linear.{phase}.0"
            sides[side].data[name] = {"input_args": before[side], "output": [result]}
            before[side] = [result]
    return sides


def answers(folder, monkeypatch, seed):
    for listed in (10_000, 0):
        monkeypatch.setattr(planning, "LISTED", listed)
        yield compared(folder, *random_sides(seed))


@pytest.mark.parametrize("first", [0, 20, 300])
def test_screened_and_whole_dumps_give_the_same_answer(tmp_path, monkeypatch, first):
    verdicts, left_out, differing = set(), 0, {}
    for seed in range(first, first + 20):
        whole, short = answers(tmp_path, monkeypatch, seed)
        if len({(x.verdict, *blamed(x)) for x in (whole, short)}) > 1:
            differing[seed] = [(x.verdict, blamed(x)) for x in (whole, short)]
        verdicts.add(whole.verdict)
        left_out += len(whole.ops) - len(short.ops)
    assert not differing
    assert verdicts >= {"agree", "diverge"} and left_out > 200
