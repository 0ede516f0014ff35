"""Reading a part of a computed tensor does not cost the whole."""

from functools import partial

import numpy as np
import pytest

from opdiff.core import boxes, layouts
from opdiff.core.codes import Coding, Scale, decoded
from opdiff.core.dtypes import BY_NAME
from opdiff.core.tensor import Tensor, keeping_fetched
from opdiff.core.view import View
from opdiff.metrics.copies import Copies
from opdiff.replay.runners.pytorch.formulas import Key, LayerCall, Reader
from opdiff.replay.runners.pytorch.layers import Embedding


def test_a_part_of_quantised_values_reads_only_its_own_codes(tmp_path):
    codes, int8 = np.arange(-64, 64, dtype="i1").reshape(16, 8), BY_NAME["int8"]
    codes[:2].tofile(tmp_path / "start")  # so reading any more would fail
    coding = Coding(int8, "stated", False, lambda: Scale(0.5, -4))
    tensor = decoded(Tensor(str(tmp_path / "start"), 0, int8, codes.shape), coding)
    assert View(tensor, tensor.recipe()).read((1, 2), (1, 2)).tolist() == [[-25.0, -24.5]]


def test_a_tensor_is_fetched_once_for_all_its_parts():
    values, fetches = np.arange(64, dtype="f4").reshape(8, 8), []
    tensor = Tensor.of(values)._replace(fetch=lambda: fetches.append(1) or values.tobytes())
    view = View(tensor, layouts.plain(values.shape))
    with keeping_fetched():
        parts = [boxes.read(view, box) for box in boxes.slabs(values.shape, 8)]
    assert len(fetches) == 1 and np.array_equal(np.concatenate(parts), values)
    view.read()
    assert len(fetches) == 2  # nothing stays in memory afterwards


@pytest.mark.parametrize("rows", [8, 4096])
def test_a_part_of_an_embedding_and_of_its_gradient(rows):
    table, ids = np.arange(3 * rows, dtype="f4").reshape(rows, 3), np.array([[5, 2, 5, 3]])
    held = {"ids": ids, "table": table, "received": np.ones((1, 4, 3), "f4")}
    read = Reader(lambda key: View.of(held[key.op]))
    call = LayerCall(Embedding(padding=3), Key("ids"), {"weight": Key("table")}, Key("received"))
    looked_up = call.formula().compute(read, np.s_[0:1, 0:3, 1:3])
    assert looked_up.tolist() == [[[16, 17], [7, 8], [16, 17]]]
    assert call.formula("weight").compute(read, np.s_[3:7, 0:1]).tolist() == [[0], [0], [2], [0]]


@pytest.mark.parametrize("name", ["int8", "int4"])
def test_a_stream_of_quantised_values_converts_only_what_is_read(tmp_path, name):
    codes, dtype = np.arange(64, dtype="i1") % 16 - 8, BY_NAME[name]
    dtype.encode(codes[:16]).tofile(tmp_path / "start")  # so reading any more would fail
    coding = Coding(dtype, "stated", False, lambda: Scale(0.5, -4))
    tensor = decoded(Tensor(str(tmp_path / "start"), 0, dtype, codes.shape), coding)
    with tensor.open() as stream:
        assert tensor.elements(stream, 9, 3).tolist() == [2.5, 3.0, 3.5]


def test_copies_of_codes_are_alike_only_under_one_coding():
    int8, codes = BY_NAME["int8"], np.arange(8, dtype="i1")
    one, other = (Coding(int8, "stated", False, partial(Scale, x, 0)) for x in (0.5, 0.25))
    original = decoded(Tensor.of(codes), one)
    copies = [decoded(Tensor.of(x), one) for x in (codes, codes[::-1])]
    assert Copies(original, copies).are_same() == [True, False]
    rescaled = [decoded(Tensor.of(x), other) for x in (codes, 2 * codes)]
    assert Copies(original, rescaled).are_same() == [False, True]
