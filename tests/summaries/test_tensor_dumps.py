"""Dumps that hold tensors, where their order in memory counts too."""

import numpy as np
import pytest

from opdiff.api.compare import compare
from tests.summaries.dumps import Dump, blamed

RANDOM = np.random.default_rng(0)
X, W = (RANDOM.normal(size=shape).astype("f4") for shape in ((2, 5, 8), (8, 24)))


def projected(root, x=X, fused=None, between=np.tanh):
    """`fused` is the order of the three parts in one product."""
    dump, parts = Dump(root / "step0" / "rank0"), np.split(W, 3, 1)

    def attend(x):
        if fused:
            whole = np.hstack([parts[k] for k in fused])
            q, k, v = np.split(
                dump.module("attn.qkv_proj", "Linear", lambda x: x @ whole, x), 3, -1
            )
        else:
            q, k, v = (
                dump.module(f"attn.{name}_proj", "Linear", lambda x, w=w: x @ w, x)
                for name, w in zip("qkv", parts, strict=True)
            )
        y = dump.module("attn.mix", "Mix", lambda q, k, v: q * k + v, q, k, v)
        return dump.module("attn.o_proj", "Linear", lambda x: x @ parts[0], between(y))

    dump.module("attn", "Attention", attend, x)
    return dump.write(root)


@pytest.mark.parametrize(
    "written", [{"x": X.swapaxes(0, 1)}, {"x": X.reshape(10, 8)}, {"fused": (0, 1, 2)}]
)
def test_other_axes_and_fused_projections_agree_with_a_note(tmp_path, written):
    sides = projected(tmp_path / "a", **written), projected(tmp_path / "g")
    for result in (compare(*sides), compare(*sides[::-1])):
        assert (result.verdict, result.coverage.share) == ("agree", 1) and result.notes


def test_parts_in_another_order_are_blamed_although_their_statistics_are_equal(tmp_path):
    result = compare(projected(tmp_path / "a", fused=(0, 2, 1)), projected(tmp_path / "g"))
    assert blamed(result)[0][0] == "Module.attn.qkv_proj.Linear.forward.0"


def test_reordering_between_two_modules_is_not_put_in_the_next(tmp_path):
    actual = projected(tmp_path / "a", between=lambda y: np.roll(y, 1, 1))
    (finding,) = compare(actual, projected(tmp_path / "g", between=np.copy)).culprits
    assert finding.op == "Module.attn.Attention.forward.0.before.o_proj"
