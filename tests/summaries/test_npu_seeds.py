"""Fused attention's seed and offset are uninitialised. The layout is that of a 910B4's dump."""

import numpy as np
import pytest

from opdiff.api.compare import compare
from tests.summaries.dumps import Dump, leaf


def attention_dump(folder, leftover, gain):
    dump, x = Dump(), np.random.default_rng(0).normal(size=(2, 8, 16)).astype("f4")
    dump.module(
        "attn", "Attention", lambda x: dump.function("NPU.npu_fusion_attention_v3", x * gain, x), x
    )
    for call in dump.data.values():
        unused = {"type": "torch.Tensor", "dtype": "torch.float16", "shape": [0], "Max": None}
        seed = {"type": "torch.Tensor", "dtype": "torch.int64", "shape": [1]}
        seed |= {"Max": leftover, "Min": leftover}
        call["output"] += [leaf(x + 1), leaf(x + 2), unused, seed, seed]
    return dump.write(folder)


@pytest.mark.parametrize(("gain", "verdict"), [(1, "agree"), (1.5, "diverge")])
def test_they_are_left_out_of_the_call_and_of_the_module_that_returns_them(tmp_path, gain, verdict):
    actual = attention_dump(tmp_path / "a", 1 << 62, gain)
    assert compare(actual, attention_dump(tmp_path / "b", 0, 1)).verdict == verdict
