"""The kernels against a plain float64 definition."""

import math
import os

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from opdiff.core import layouts
from opdiff.core.dtypes import BY_NAME, DTYPES, FLOAT16
from opdiff.core.errors import DamagedFile
from opdiff.core.tensor import Tensor
from opdiff.core.view import View
from opdiff.metrics import measure as measuring
from opdiff.metrics import walks
from opdiff.metrics.measure import measure, measure_arrays


def defined(actual, reference):
    a, r = (np.asarray(x, np.float64).ravel() for x in (actual, reference))
    d = np.abs(a - r)
    floor = 2.0**-52 * (np.abs(r).max() if np.abs(r).max() < 1e-15 else 1)
    relative = np.divide(d, np.abs(r), out=np.zeros_like(d), where=np.abs(r) > floor)

    def distribution(x):
        x = np.maximum((x - x.min()) / np.ptp(x) if np.ptp(x) else x, 2.0**-23)
        return x / x.sum()

    p, q = distribution(a), distribution(r)
    return {
        "cosine": a @ r / np.linalg.norm(a) / np.linalg.norm(r),
        "max_abs_error": d.max(),
        "accumulated_relative_error": relative.sum(),
        "relative_error": np.linalg.norm(d) / np.linalg.norm(r),
        "kl_divergence": np.sum(p * np.log(p / q)),
        "mean_abs_error": d.mean(),
        "rms_error": math.sqrt(np.mean(d * d)),
        "max_relative_error": relative.max(),
        "mean_relative_error": relative.mean(),
        "gain": a @ r / (r @ r),
        "peak_error": np.max(d / (np.abs(r) + math.sqrt(np.mean(r * r)))),
        "lost_rms": math.sqrt(np.mean(np.where(a == 0, d * d, 0))),
        "differing": np.count_nonzero(d),
    }


def assert_matches(stats, actual, reference, skip=()):
    for name, expected in defined(actual, reference).items():
        slack = 1e-7 if name in ("kl_divergence", "cosine", "gain") else 0
        if name not in skip:
            assert getattr(stats, name) == pytest.approx(expected, rel=2e-5, abs=slack), name
    for side, values in ((stats.actual, actual), (stats.reference, reference)):
        values = np.asarray(values, np.float64)
        assert (side.min, side.max) == (values.min(), values.max())
        assert side.std == pytest.approx(values.std(), rel=1e-5, abs=1e-7 * abs(side.mean))
        assert side.mean == pytest.approx(values.mean(), rel=1e-6, abs=1e-6 * values.std())


def noisy(shape, seed=0, noise=0.05):
    rng = np.random.default_rng(seed)
    reference = rng.standard_normal(shape).astype(np.float32)
    return (reference + noise * rng.standard_normal(shape)).astype(np.float32), reference


def on_device(values, layout, origin="NCHW", dtype=FLOAT16, groups=1):
    """A view whose padding is NaN, and its logical values."""
    recipe = layouts.design(layout, origin, values.shape, dtype, groups)
    stored = np.where(recipe.pack(np.ones(values.shape, bool)), recipe.pack(values), np.nan)
    raw = dtype.encode(stored)
    tensor = Tensor("device", 0, dtype, stored.shape, layout, fetch=raw.tobytes)
    return View(tensor, recipe), recipe.unpack(dtype.decode(raw, stored.size))


def test_the_specifications_worked_example():
    stats = measure_arrays(np.float32([1, 2, 3, 4]), np.float32([1, 2.5, 2, 0]))
    found = [getattr(stats, name) for name in list(defined([1], [1]))[:9]]
    expected = [0.653197, 4, 0.7, 1.238278, 7.822626, 1.375, 2.076656, 0.5, 0.175]
    # Six printed decimals, or a few float32 roundings: each processor sums in its own order.
    assert found == pytest.approx(expected, abs=1e-6, rel=2.0**-21)


@settings(max_examples=150)
@given(
    st.lists(st.sampled_from([1, 2, 3, 7, 8, 16, 17, 35]), min_size=1, max_size=4).map(tuple),
    st.sampled_from(["NC1HWC0", "NC1HWC0_C04", "FRACTAL_NZ", "FRACTAL_Z", "HWCN", "ND"]),
    st.sampled_from(["NCHW", "NHWC"]),
    st.sampled_from(["float16", "bfloat16", "float32", "float64", "float8_e5m2"]),
    st.sampled_from(["ND", "FRACTAL_NZ_C0_8", "NC1HWC0"]),
)
def test_any_two_layouts_are_walked_in_step_and_without_padding(
    shape, layout, origin, dtype, other
):
    values, reference = noisy(shape, noise=0.3)
    view, actual = on_device(values, layout, origin, BY_NAME[dtype])
    stats = measure(view, on_device(reference, other, origin, BY_NAME["float32"])[0])
    assert (stats.count, stats.actual.nan) == (reference.size, 0)
    assert_matches(stats, actual, reference)
    worst = stats.worst_element
    assert (worst.actual, worst.reference) == (actual[worst.index], reference[worst.index])
    assert abs(worst.actual - worst.reference) == pytest.approx(stats.max_abs_error)


@pytest.mark.parametrize(
    ("layout", "origin", "shape", "groups"),
    [
        ("NC1HWC0", "NCHW", (3, 40, 90, 100), 1),
        ("NC1HWC0", "NHWC", (1, 700, 300, 3), 1),
        ("FRACTAL_NZ", "ND", (2, 530, 1030), 1),
        ("NDC1HWC0", "NCDHW", (2, 20, 9, 30, 40), 1),
        ("FRACTAL_Z", "NCHW", (48, 2, 3, 3), 24),
        ("FRACTAL_Z_C04", "HWCN", (7, 7, 3, 20), 1),
        ("ND", "ND", (1_000_003,), 1),
        ("ND", "ND", (200_000, 3), 1),
    ],
)
def test_slabs_and_ranges_merge_to_the_whole(monkeypatch, layout, origin, shape, groups):
    monkeypatch.setattr(measuring, "RANGE_SLABS", 2)
    values, reference = noisy(shape)
    view, actual = on_device(values, layout, origin, groups=groups)
    assert_matches(measure(view, View.of(reference)), actual, reference)


def in_file(view, path):
    path.write_bytes(b"header" + view.tensor.fetch())
    return view._replace(tensor=view.tensor._replace(path=str(path), offset=6, fetch=None))


@settings(max_examples=150)
@given(
    st.lists(st.sampled_from([1, 3, 16, 17, 35]), min_size=1, max_size=4).map(tuple),
    st.lists(st.sampled_from(["NC1HWC0", "FRACTAL_NZ", "FRACTAL_Z", "HWCN", "ND"]), min_size=2),
    st.sampled_from(["float16", "float32", "float64", "float8_e5m2", "int64"]),
    st.sampled_from([200, 5000]),
)
@example((3, 3, 16), ["HWCN", "NC1HWC0"], "float8_e5m2", 200)  # the walk merges two axes
def test_the_kernel_reads_every_slab_of_a_file_and_those_at_its_edges(
    tmp_path_factory, shape, sides, dtype, slab
):
    folder, (values, reference) = tmp_path_factory.getbasetemp(), noisy(shape, noise=0.3)
    with np.errstate(invalid="ignore"):
        view, actual = on_device(values * 9 + 40, sides[0], dtype=BY_NAME[dtype])
    other, reference = on_device(reference * 9 + 40, sides[1], dtype=BY_NAME["float32"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(walks, "SLAB", slab)
        patch.setattr(walks, "_SHORT_READ", 1)
        patch.setattr(walks, "plan", walks.Walk)
        stats = measure(in_file(view, folder / "a"), in_file(other, folder / "r"))
    assert (stats.count, stats.actual.nan) == (reference.size, 0)
    assert_matches(stats, actual, reference, skip=["kl_divergence"] * (dtype == "float8_e5m2"))
    assert stats.worst_element.reference == reference[stats.worst_element.index]


def test_a_file_that_ends_in_a_later_slab_is_named(tmp_path):
    actual, reference = (View.of(x) for x in noisy((3, walks.SLAB)))
    actual, reference = in_file(actual, tmp_path / "a"), in_file(reference, tmp_path / "cut.npy")
    os.truncate(tmp_path / "cut.npy", 10 * walks.SLAB)
    with pytest.raises(DamagedFile, match=r"cut\.npy"):
        measure(actual, reference)


@pytest.mark.parametrize("mean", [0, 1, 1.7, 1.8, 30])
@pytest.mark.parametrize("noise", [1e-3, 0.09, 0.11, 3])
def test_spreads_are_exact_whichever_pass_gives_them(mean, noise):
    actual, reference = (x + np.float32(mean) for x in noisy(600_000, noise=noise))
    assert_matches(measure_arrays(actual, reference), actual, reference)


def test_ranges_measured_apart_give_the_same_statistics(monkeypatch, tmp_path):
    monkeypatch.setattr(measuring, "RANGE_SLABS", 1)
    actual, reference = noisy((5, 300, 1000))
    actual[3, 17] += 1
    views = []
    for name, values in (("a", actual), ("r", reference)):
        values.tofile(tmp_path / name)
        tensor = Tensor(str(tmp_path / name), 0, BY_NAME["float32"], values.shape)
        views.append(View(tensor, tensor.recipe()))
    ranges = []
    stats = measure(*views, lambda tasks: [ranges.append(task) or task() for task in tasks])
    assert len(ranges) > 4
    assert_matches(stats, actual, reference)
    assert (stats.worst_slice.axis, stats.worst_slice.index) == (1, 17)


@pytest.mark.parametrize(
    "dtype", [d for d in DTYPES if d.kind in ("float", "int", "bool")], ids=str
)
def test_every_dtype_is_measured_by_its_values(dtype):
    shape = (3, 21, 5)
    raw = dtype.encode(np.random.default_rng(1).uniform(0, 7, shape).round(dtype.kind == "float"))
    actual = dtype.decode(raw, math.prod(shape)).reshape(shape)
    reference = noisy(shape)[1]
    view = View(Tensor("t", 0, dtype, shape, fetch=raw.tobytes), layouts.plain(shape))
    assert_matches(measure(view, View.of(reference)), actual, reference)


@pytest.mark.parametrize("scale", [1e20, 1e-20, 1e36, 1e-36])
@pytest.mark.parametrize("size", [50, 600_000])
def test_float32_extremes_neither_overflow_nor_vanish(scale, size):
    actual, reference = (x * np.float32(scale) for x in noisy(size))
    assert_matches(measure_arrays(actual, reference), actual, reference)
    assert measure_arrays(-reference, reference).cosine == pytest.approx(-1)


@pytest.mark.parametrize("scale", [2.0**800, 2.0**-800])
def test_float64_extremes_scale_exactly(scale):
    actual, reference = (x.astype(np.float64) for x in noisy(100))
    stats, plain = (
        measure_arrays(actual * scale, reference * scale),
        measure_arrays(actual, reference),
    )
    assert stats.relative_error == pytest.approx(plain.relative_error)
    assert stats.max_relative_error == pytest.approx(plain.max_relative_error)
    assert stats.rms_error / scale == pytest.approx(plain.rms_error)


def test_a_small_spread_survives_a_large_mean():
    actual, reference = (x / 100 + np.float32(1e4) for x in noisy(100_000))
    assert_matches(measure_arrays(actual, reference), actual, reference)


@pytest.mark.parametrize(
    ("value", "dtype"),
    [(2**24, "int32"), (2**62, "int64"), (-(2**63), "int64"), (2**64 - 2, "uint64")],
)
def test_large_integers_that_differ_by_one_differ(value, dtype):
    stats = measure_arrays(np.array([5, value + 1], dtype), np.array([5, value], dtype))
    assert (stats.differing, stats.max_abs_error, stats.worst_element.index) == (1, 1, (1,))


def test_unsigned_integers_do_not_wrap():
    assert measure_arrays(np.uint8([1]), np.uint8([2])).max_abs_error == 1


def test_the_imaginary_part_counts():
    stats = measure_arrays(np.complex64([1 + 1j, 2 + 5j]), np.complex64([1 + 1j, 2 + 2j]))
    assert (stats.max_abs_error, stats.worst_element.index) == (3, (1,))


def test_nan_and_inf_are_counted_and_the_rest_is_measured():
    actual, reference = (x + 9 for x in noisy((40, 300)))
    actual[[2, 3, 30], [5, 6, 7]] = np.inf, np.nan, -np.inf
    reference[[2, 3, 30, 39], [5, 6, 7, 8]] = np.inf, np.nan, np.inf, np.nan
    stats, finite = measure_arrays(actual, reference), np.isfinite(actual) & np.isfinite(reference)
    assert (stats.actual.nan, stats.actual.inf, stats.reference.nan, stats.reference.inf) == (
        1,
        2,
        2,
        2,
    )
    assert (stats.nonfinite_mismatches, stats.first_nonfinite_mismatch) == (2, (30, 7))
    assert stats.finite == finite.sum()
    assert_matches(stats, actual[finite], reference[finite], skip=("kl_divergence", "differing"))


def test_a_small_spread_survives_a_large_mean_beside_nan():
    actual, reference = (x / 100 + np.float32(1e4) for x in noisy(100_000))
    actual[::2] = np.nan
    stats = measure_arrays(actual, reference)
    assert_matches(stats, actual[1::2], reference[1::2], skip=("kl_divergence", "differing"))


def test_saturation_is_counted_only_where_the_reference_lies_beyond():
    stats = measure_arrays(np.float16([65504, -65504, 65504, 1]), np.float32([7e4, -9e4, 65500, 1]))
    assert stats.saturated == 2


def test_a_mask_does_not_hide_the_error_beside_it():
    actual, reference = noisy((8, 16))
    actual[:, 12:], reference[:, 12:] = -65504, np.finfo(np.float32).min
    unmasked = measure_arrays(actual, reference).unmasked
    assert_matches(unmasked, actual[:, :12], reference[:, :12], skip=("kl_divergence",))


def test_an_empty_tensor_has_no_error():
    assert measure_arrays(np.zeros((0, 3)), np.zeros((0, 3))).differing == 0


@given(
    st.data(),
    st.sampled_from(["NC1HWC0", "FRACTAL_NZ", "FRACTAL_Z", "ND"]),
    st.sampled_from(["float16", "int4"]),
)
def test_any_box_reads_as_the_same_slice_of_the_whole(data, layout, name):
    shape, dtype = (3, 70, 5, 19), BY_NAME[name]
    values = np.random.default_rng(0).integers(-8, 8, shape)
    recipe = layouts.design(layout, "NCHW", shape, dtype)
    raw = dtype.encode(recipe.pack(values))
    view = View(Tensor("t", 0, dtype, recipe.stored_shape, fetch=raw.tobytes), recipe)
    starts = tuple(data.draw(st.integers(0, n - 1)) for n in shape)
    extents = tuple(data.draw(st.integers(1, n - s)) for n, s in zip(shape, starts, strict=True))
    box = tuple(slice(s, s + n) for s, n in zip(starts, extents, strict=True))
    assert np.array_equal(view.read(starts, extents), values[box])
