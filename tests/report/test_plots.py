"""Plot data, against values worked out by hand."""

import numpy as np
import pytest

import opdiff
from tests.pairing.networks import Network
from tests.report.results import CULPRIT


@pytest.fixture
def plots(tmp_path):
    def of(actual, reference):
        np.save(tmp_path / "a.npy", actual)
        np.save(tmp_path / "b.npy", reference)
        (found,) = opdiff.compare(tmp_path / "a.npy", tmp_path / "b.npy").plots
        return found

    return of


def test_only_culprits_and_the_last_wrong_output_are_plotted(faulty, healthy):
    wrong = [op.name for op in faulty.ops if op.state == "inherits"]
    assert [x.tensor for x in faulty.plots] == [f"{CULPRIT}:output:0", f"{wrong[-1]}:output:0"]
    assert healthy.plots == ()


def test_a_tail_in_device_order_shows_in_the_last_rows_and_channels(faulty):
    found = faulty.plots[0]
    assert [axis.letter for axis in (*found.heat_map.axes, *found.channels.axes)] == list("HWC")
    heat, channels = np.reshape(found.heat_map.errors, (16, 16)), np.array(found.channels.errors)
    assert heat[:12].max() < 0.01 < heat[13:].min()
    assert channels[:16].max() < 0.01 < channels[16:].max()


def test_errors_are_rms_over_the_references_rms(plots):
    reference = np.full((1, 4, 2, 3), 2, np.float32)
    actual = reference.copy()
    actual[0, 3, 1, 2], actual[0, 1, 0, 0] = 10, 0
    found = plots(actual, reference)
    assert found.heat_map.errors == (0.5, 0, 0, 0, 0, 2)  # 1 and 4, among 4 channels
    assert found.channels.errors == (0, 0.408, 0, 1.63)  # among 6 places
    assert [(x.index, x.actual, x.reference) for x in found.worst] == [
        ((0, 3, 1, 2), "10", "2"),
        ((0, 1, 0, 0), "0", "2"),
    ]
    histogram = found.histogram
    assert (histogram.low, histogram.high) == (0, 10)
    assert {i: n for i, n in enumerate(histogram.actual) if n} == {0: 1, 9: 22, 47: 1}
    assert (10, 2) in zip(found.scatter.actual, found.scatter.reference, strict=True)


def test_a_short_last_bin_is_not_diluted(plots):
    found = plots(np.full(1025, 1.5), np.ones(1025))
    assert found.channels.axes[0].width == 3 and set(found.channels.errors) == {0.5}


def test_nan_on_one_side_is_marked_and_on_both_is_not(plots):
    found = plots(np.array([np.nan, np.nan, np.inf, 1]), np.array([1, np.nan, np.inf, 1]))
    assert found.channels.errors == (None, 0, 0, 0)
    assert [(x.index, x.actual) for x in found.worst] == [((0,), "nan")]


def test_a_large_tensor_is_plotted_around_its_worst_element(plots):
    reference = np.ones((3, 8, 256, 256), np.float32)
    actual = reference.copy()
    actual[2, 5, 100, 200] = 900
    found = plots(actual, reference)
    assert found.starts[0] == 2 and [x.index for x in found.worst] == [(2, 5, 100, 200)]
    assert np.argmax(found.heat_map.errors) == 25 * 64 + 50


def test_an_attention_mask_is_left_out(tmp_path):
    reference = np.tile(np.array([1, -1, -3e38], np.float32), (8, 1))
    actual = np.tile(np.array([1, -3, -65504], np.float32), (8, 1))
    net = Network(tmp_path).op("scores", "Add", (), [actual]).golden("scores", reference)
    (found,) = net.op("weights", "SoftmaxV2", ["scores"], [actual], dumped=False).compare().plots
    assert found.channels.errors == (0, 2, 0) and found.histogram.low == -3


def test_an_overflow_has_its_share_of_each_cell(plots):
    reference = np.ones((1, 4, 2, 2), np.float32)
    actual = reference.copy()
    actual[0, :3, 0, 0], actual[0, 0, 1, 1] = np.inf, np.nan
    found = plots(actual, reference)
    assert found.heat_map.errors == (None, 0, 0, None)
    assert found.heat_map.nonfinite == (0.75, 0, 0, 0.25)
    assert found.channels.nonfinite == (0.5, 0.25, 0.25, 0)
