"""A file that looks like a dump, and is not used, is named."""

import numpy as np
import pytest

import opdiff
from tests.engine.test_other_systems import TIME, VALUES, dump


@pytest.fixture
def sides(tmp_path):
    return dump(tmp_path / "a").parent, dump(tmp_path / "r").parent


@pytest.mark.parametrize("ending", [" (1)", ".bak", " - 副本", "~", ".gz", "_old"])
@pytest.mark.parametrize("side", [0, 1])
def test_a_renamed_dump_is_named(sides, ending, side):
    path = dump(sides[side], "other", VALUES * np.nan)
    path.rename(f"{path}{ending}")
    (note,) = opdiff.compare(*sides).notes
    assert f"{path.name}{ending}" in note


def test_a_renamed_reference_is_named(sides, tmp_path):
    for name in (f"op.0.{TIME}.npy", f"op.0.{TIME} (1).npy"):
        np.save(tmp_path / name, VALUES)
    (note,) = opdiff.compare(sides[0], tmp_path).notes
    assert "(1).npy" in note


def test_an_older_dump_is_named_only_if_it_differs(sides):
    dump(sides[0], time=TIME - 9)
    assert opdiff.compare(*sides).notes == ()
    older = dump(sides[0], values=VALUES * np.nan, time=TIME - 5)
    (note,) = opdiff.compare(*sides).notes
    assert older.name in note and "older" in note


def test_what_was_converted_from_a_dump_is_no_stray(sides):
    assert opdiff.convert(sides[0], sides[0], file_type="bin").files
    (sides[0] / "notes.txt").touch()
    assert opdiff.compare(*sides).notes == ()


def test_a_series_shows_the_notes_of_pairs_that_agree(tmp_path):
    for step in range(4):
        dump(tmp_path / f"r/step{step}"), dump(tmp_path / f"a/step{step}")
    older = [dump(tmp_path / f"a/step{step}", values=-VALUES, time=TIME - 5) for step in (1, 3)]
    for _ in ("compared", "resumed"):
        note = opdiff.compare_series(tmp_path / "a", tmp_path / "r", tmp_path / "out").notes[-1]
        assert note.startswith("Step 1, rank 0: ") and older[0].name in note and note.endswith("1.")
