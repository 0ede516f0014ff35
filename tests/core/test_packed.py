"""What is kept packed or by column reads as the objects that it stands for."""

import copy
import dataclasses
import json
import pickle

import numpy as np
import orjson
import pytest

import opdiff
from opdiff.core.packed_stats import PackedStats
from opdiff.core.stats import Stats
from opdiff.core.table import Table
from opdiff.metrics.measure import measure_arrays
from opdiff.pipeline import reading, reports
from opdiff.report import terminal

PAIRS = {
    "near": ([[1, 2], [3, 4.5]], [[1, 2], [3, 4]]),
    "equal": ([1, 2], [1, 2]),
    "scalar": (1, 2),
    "zero reference": ([1, 2], [0, 0]),
    "nan": ([[1, np.nan], [3, 5]], [[1, 2], [3, 4]]),
}


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    opdiff.demo(folder := tmp_path_factory.mktemp("demo") / "run")
    return folder / "npu", folder / "reference", folder / "graph.json"


@pytest.mark.parametrize("name", PAIRS)
def test_packed_statistics_read_as_ordinary_ones(name):
    packed = measure_arrays(*(np.array(side, np.float32) for side in PAIRS[name]))
    plain = packed.unpacked()
    assert (type(packed), type(plain)) == (PackedStats, Stats)
    assert packed == plain == pickle.loads(pickle.dumps(packed)) == dataclasses.replace(packed)
    assert hash(packed) == hash(plain) and packed != dataclasses.replace(plain, count=99)
    assert orjson.dumps(packed.as_dict()) == orjson.dumps(dataclasses.asdict(plain))


@pytest.mark.parametrize("name", PAIRS)
def test_a_tensor_too_large_for_the_record_has_the_same_statistics(name, monkeypatch):
    sides = [np.tile(np.array(side, np.float32), (8, 8)) for side in PAIRS[name]]
    packed = measure_arrays(*sides)
    monkeypatch.setattr("opdiff.core.packed_stats._MOST_COUNTED", 0)
    plain = measure_arrays(*sides)
    assert type(plain) is Stats and repr(plain) == repr(packed.unpacked())


def test_packed_statistics_keep_both_indices_and_what_is_undefined():
    stats = measure_arrays(*(np.array(side, np.float32) for side in PAIRS["nan"]))
    assert (stats.first_nonfinite_mismatch, stats.worst_element) == ((0, 1), ((1, 1), 5, 4))
    assert stats.kl_divergence is None and (stats.actual.nan, stats.actual.max) == (1, 5)


def test_forking_changes_no_report(demo, tmp_path, monkeypatch):
    def written(name):
        files = opdiff.compare(*demo, tmp_path / name, jobs=2).files
        with open(files["csv"], "rb") as table:
            return table.read(), *((tmp_path / name / f"report.{x}").read_bytes() for x in kinds)

    kinds = "json", "html"
    usual = written("usual")
    monkeypatch.setattr(reading, "_WORTH_A_PROCESS", 2)
    monkeypatch.setattr(reports, "_WORTH_A_PROCESS", 0)
    assert written("forked") == usual


def test_reports_and_the_screen_make_no_object_for_each_tensor(demo, tmp_path):
    result = opdiff.compare(*demo, tmp_path)
    assert "DIVERGE" in terminal.screen(result)
    assert {type(vars(result)[name]) for name in ("ops", "tensors")} == {Table}


@pytest.mark.parametrize(
    "through",
    [lambda x: x, copy.deepcopy, dataclasses.replace, lambda x: pickle.loads(pickle.dumps(x))],
)
def test_a_result_s_lists_are_tuples_of_dataclasses(demo, tmp_path, through):
    result = through(opdiff.compare(*demo, tmp_path))
    stored = json.loads((tmp_path / "report.json").read_bytes())
    assert orjson.loads(orjson.dumps(result))["tensors"] == stored["tensors"]
    assert json.loads(json.dumps(dataclasses.asdict(result)))["ops"] == stored["ops"]
    assert type(result.tensors) is type(result.ops) is tuple
    assert {type(each.stats) for each in result.tensors if each.stats} == {Stats}
    assert result.tensors == opdiff.load_report(tmp_path / "report.json").tensors
