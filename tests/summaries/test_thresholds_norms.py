"""What the same call in the earlier layers says of a norm. The figures are written by hand."""

import pytest

from opdiff.pairing.calls import planning
from tests.summaries.dumps import blamed, compared, layers

STEP = 2**-8  # of bfloat16
# Estimates of 2.4% and 6%, which hide all smaller ones from the rule for growth.
NOISY = {(0, "down"): {"Min": 1.12}, (1, "up"): {"Min": 1.3}}


def run(folder, changes, **form):
    return compared(folder, layers(changes, **form), layers({}, **form))


def norm(floors, floor=STEP):
    """With the extremes unchanged, as where a part of the values is lost."""
    return {"Norm": 1 - STEP - floors * floor}


@pytest.mark.parametrize("listed", [0, planning.LISTED])
@pytest.mark.parametrize(
    ("floors", "verdict"),
    [(3.4, "agree"), (3.6, "inconclusive"), (4.9, "inconclusive"), (5.1, "diverge")],
)
def test_a_norm_is_a_suspect_then_a_culprit(tmp_path, monkeypatch, listed, floors, verdict):
    monkeypatch.setattr(planning, "LISTED", listed)
    result = run(tmp_path, NOISY | {(25, "down"): norm(floors)})
    assert result.verdict == verdict
    assert ("layers.25.down" in result.summary) == (verdict != "agree")


def test_the_evidence_gives_the_change_and_its_floor(tmp_path):
    gain = dict.fromkeys(("Max", "Min", "Norm"), 1.05)
    (finding,) = run(tmp_path, NOISY | {(25, "down"): gain}).culprits
    assert "norm is 5% off, where rounding usually explains about 0.39%" in finding.evidence


@pytest.mark.parametrize(("earlier", "verdict"), [("down", "agree"), ("up", "diverge")])
def test_only_the_same_call_raises_the_floor(tmp_path, earlier, verdict):
    assert run(tmp_path, NOISY | {(5, earlier): norm(3), (25, "down"): norm(7)}).verdict == verdict


def test_a_norm_that_a_few_huge_values_carry_may_move_with_them(tmp_path):
    moved = {(25, "down"): {"Max": 1.1, "Norm": 1.06}}
    assert run(tmp_path, NOISY | moved, peak=80).verdict == "agree"


@pytest.mark.parametrize("listed", [0, planning.LISTED])
@pytest.mark.parametrize(("layer", "verdict"), [(15, "inconclusive"), (5, "diverge")])
def test_no_blame_soon_after_huge_values_moved(tmp_path, monkeypatch, listed, layer, verdict):
    monkeypatch.setattr(planning, "LISTED", listed)
    changes = NOISY | {(layer, "up"): {"Max": 1.03}, (25, "down"): norm(6)}
    assert run(tmp_path, changes, peak=80).verdict == verdict


@pytest.mark.parametrize(
    ("first", "culprit"),
    [
        ({(23, "up"): norm(4)}, "23.up"),
        ({(25, "up"): {"Norm": 0.96, "Max": 0.75}}, "25.up"),
        ({(5, "up"): norm(4)}, "25.down"),
    ],
)
def test_the_culprit_is_where_the_change_began(tmp_path, first, culprit):
    result = run(tmp_path, NOISY | first | {(25, "down"): {"Norm": 0.93}})
    assert blamed(result) == [(f"Module.layers.{culprit}.Linear.forward.0", "statistics")]


def test_a_jump_just_before_a_wrong_norm_is_where_it_began(tmp_path):
    result = run(tmp_path, {(25, "up"): {"Max": 1.2}, (25, "down"): {"Norm": 1.06}})
    assert blamed(result) == [("Module.layers.25.up.Linear.forward.0", "statistics")]


def test_the_first_suspect_is_named_first(tmp_path):
    result = run(tmp_path, {(5, "up"): {"Max": 1.2}, (25, "down"): norm(4)})
    assert result.summary.startswith("Module.layers.5.up.Linear.forward.0 is a suspect")


@pytest.mark.parametrize(("gain", "verdict"), [(0.9, "agree"), (0.5, "diverge")])
def test_a_gradient_is_wrong_only_by_a_gross_gain(tmp_path, gain, verdict):
    noisy = {(n, "up"): {"Max": 1 + 0.04 * 1.8**n} for n in range(8)}
    scaled = {(25, "down"): dict.fromkeys(("Max", "Min", "Norm"), gain)}
    assert run(tmp_path, noisy | scaled, phase="backward").verdict == verdict


def test_gradients_that_drift_as_a_whole_are_left_open(tmp_path):
    drift = {(n, x): {"Norm": 1 + n / 50} for n in range(30) for x in ("up", "down")}
    assert run(tmp_path, drift, phase="backward").verdict == "inconclusive"


def test_a_gain_just_past_the_tolerance_is_not_blamed_where_the_run_is_noisy(tmp_path):
    changes = {(20, "up"): {"Max": 1.04}, (25, "down"): {"Norm": 0.945}}
    assert run(tmp_path, changes, peak=80).verdict == "inconclusive"


@pytest.mark.parametrize(("floors", "verdict"), [(8.6, "inconclusive"), (8.9, "diverge")])
def test_the_norm_of_a_few_tokens_may_move_further(tmp_path, floors, verdict):
    # Four rows: 3.5 * (1 + 3 / 2) floors.
    assert run(tmp_path, NOISY | {(25, "down"): norm(floors)}, rows=4).verdict == verdict


@pytest.mark.parametrize("listed", [0, planning.LISTED])
@pytest.mark.parametrize(("top", "verdict"), [(0.88, "agree"), (0.8, "inconclusive")])
def test_a_jump_that_is_too_small_to_blame_is_no_agreement(
    tmp_path, monkeypatch, listed, top, verdict
):
    monkeypatch.setattr(planning, "LISTED", listed)
    result = run(tmp_path, {(25, "down"): {"Max": top}})
    assert result.verdict == verdict
    assert ("25.down.Linear.forward.0 is a suspect" in result.summary) == (verdict != "agree")
