"""Reading a part of a computed tensor does not cost the whole."""

import numpy as np

from opdiff.core import boxes, layouts
from opdiff.core.codes import Coding, Scale, decoded
from opdiff.core.dtypes import BY_NAME
from opdiff.core.tensor import Tensor, keeping_fetched
from opdiff.core.view import View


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
