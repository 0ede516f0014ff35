"""One tensor in all its places, with the work shared among workers."""

import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opdiff.core.view import View
from opdiff.metrics import copies, walks
from opdiff.metrics import measure as measuring
from opdiff.metrics.jobs import Job, Pair
from tests.metrics.test_measure import in_file, noisy, on_device


@pytest.mark.parametrize("place", [0, walks.SLAB + 1, -1])
def test_one_changed_value_in_any_range_shows_in_that_copy_alone(monkeypatch, tmp_path, place):
    monkeypatch.setattr(copies, "_RANGE_BYTES", 300_001)
    monkeypatch.setattr(measuring, "RANGE_SLABS", 1)
    values = np.ones(3 * walks.SLAB, np.float32)
    changed = values.copy()
    changed[place] = 2
    sound, broken = (in_file(View.of(x), tmp_path / str(x[place])) for x in (values, changed))
    same, other = Pair(sound, sound), Pair(broken, sound)
    outcomes = Job([[same, same, other], [same], [other]]).run(lambda tasks: [x() for x in tasks])
    assert [x.is_copy for x in outcomes] == [None, True, False, None, None]
    assert [x.stats.differing for x in outcomes] == [0, 0, 1, 0, 1]


def test_equal_values_with_another_reference_are_measured_against_their_own():
    ones, twos = View.of(np.ones(4, np.float32)), View.of(np.full(4, 2, np.float32))
    outcomes = Job([[Pair(ones, ones)], [Pair(ones, twos)]]).run()
    assert [x.stats.differing for x in outcomes] == [0, 4]


@settings(max_examples=300)
@given(
    st.lists(st.sampled_from([1, 3, 16, 17, 35]), min_size=1, max_size=4).map(tuple),
    st.lists(st.sampled_from(["NC1HWC0", "FRACTAL_NZ", "FRACTAL_Z", "HWCN", "ND"]), min_size=2),
    st.sampled_from([200, 5000, walks.SLAB]),
    st.integers(0, 1 << 30),
)
def test_one_changed_byte_of_a_copy_shows_in_any_layout_and_in_padding(
    tmp_path_factory, shape, layouts, slab, place
):
    folder, (values, expected) = tmp_path_factory.getbasetemp(), noisy(shape)
    reference, forms = in_file(View.of(expected), folder / "reference"), []
    for layout in layouts[:2]:
        view, _ = on_device(values, layout)
        made, same, other = (in_file(view, folder / f"{len(forms)}-{n}") for n in range(3))
        with open(other.tensor.path, "r+b") as file:
            file.seek(other.tensor.offset + (at := place % view.tensor.nbytes))
            file.write(bytes([view.tensor.fetch()[at] ^ 1]))
        forms.append([Pair(x, reference) for x in (made, same, other)])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(walks, "SLAB", slab)
        patch.setattr(walks, "_SHORT_READ", 1)
        patch.setattr(walks, "plan", walks.Walk)
        assert [x.is_copy for x in Job(forms).run()] == [None, True, False] * 2
        assert [x.is_copy for x in Job([x[::2] for x in forms]).run()] == [None, False] * 2


@pytest.mark.parametrize("size", [40, 3 * walks.SLAB + 1])
def test_true_copies_are_proved_while_their_original_is_measured(monkeypatch, tmp_path, size):
    monkeypatch.setattr(copies, "same_bytes", lambda *_: pytest.fail("read again"))
    view = View.of(noisy(size)[0])
    form = [Pair(in_file(view, tmp_path / name), view) for name in "abc"]
    assert [x.is_copy for x in Job([form, form]).run()] == [None, True, True] * 2


@pytest.mark.parametrize("harm", [os.unlink, lambda path: os.truncate(path, 100)])
def test_a_damaged_copy_is_named_and_its_original_is_still_measured(tmp_path, harm):
    view = View.of(noisy(400)[0])
    form = [Pair(in_file(view, tmp_path / name), view) for name in ("made", "broken")]
    harm(tmp_path / "broken")
    made, copy = Job([form]).run()
    assert (made.stats.count, made.damage, copy.stats, copy.is_copy) == (400, None, None, None)
    assert "broken" in copy.damage


def test_a_tensor_may_have_more_readers_than_the_process_may_have_open_files(tmp_path):
    resource = pytest.importorskip("resource")
    ones, twos = (in_file(View.of(np.full(9, n, np.float32)), tmp_path / str(n)) for n in (1, 2))
    form = [Pair(ones, ones)] * 600 + [Pair(twos, ones)]
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (500, limits[1]))
    try:
        outcomes = Job([form]).run()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert [x.is_copy for x in outcomes] == [None, *[True] * 599, False]
