import numpy as np
import pytest

from opdiff.core import layouts
from opdiff.core.dtypes import FLOAT16
from opdiff.core.tensor import Tensor
from opdiff.core.view import View
from opdiff.metrics.widening import widened
from opdiff.replay import reading


@pytest.mark.parametrize("count", [5, 4099, 1 << 16])
def test_every_float16_is_widened_as_numpy_does(count):
    values = np.arange(1 << 16).astype(np.uint16).view(np.float16)[::-1][:count]
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(widened(values), values.astype(np.float32), strict=True)


def test_every_order_of_axes_is_widened_as_numpy_does():
    random = np.random.default_rng(0)
    for _ in range(200):
        shape = [*random.choice([1, 2, 7, 8, 16, 19], random.integers(0, 4)), 45, 101]
        bits = random.integers(0, 1 << 16, random.permutation(shape), np.uint16)
        bits = np.moveaxis(bits, random.choice([-1, -1, 0]), random.integers(bits.ndim))
        with np.errstate(invalid="ignore"):
            values = bits.view(np.float16)
            np.testing.assert_array_equal(widened(values), values.astype(np.float32), strict=True)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC", "NC1HWC0", "FRACTAL_Z", "FRACTAL_NZ"])
def test_any_box_holds_its_own_values_however_reads_are_joined_and_kept(layout):
    random = np.random.default_rng(0)
    values = random.standard_normal((3, 40, 70, 90)).astype(np.float16)
    recipe = layouts.design(layout, "NCHW", values.shape, FLOAT16)
    view = View(Tensor.of(recipe.pack(values)), recipe)
    ends = [
        [sorted(random.choice(n + 1, 2, False).tolist()) for n in values.shape] for _ in range(40)
    ]
    with reading.keeping_reads():
        for each in ends * 2:
            box = tuple(slice(*pair) for pair in each)
            np.testing.assert_array_equal(reading.read(view, box), values[box])
