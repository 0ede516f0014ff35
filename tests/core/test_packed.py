"""What is kept packed or by column reads as the objects that it stands for."""

import copy
import dataclasses
import itertools
import json
import pickle
import random

import numpy as np
import orjson
import pytest

import opdiff
from opdiff.core import packed_list
from opdiff.core.compact import NO_SLOTS, ByNumber, with_slot
from opdiff.core.dtypes import FLOAT16, FLOAT32
from opdiff.core.graph import Port
from opdiff.core.packed_list import PackedList, compacted, mapped
from opdiff.core.packed_stats import PackedStats
from opdiff.core.run import RECORD_PARTS, OpRecord
from opdiff.core.stats import Stats
from opdiff.core.table import Table
from opdiff.core.tensor import Tensor, Unreadable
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


@pytest.fixture
def always_packed(monkeypatch):
    monkeypatch.setattr(packed_list, "LONG", 0)
    monkeypatch.setattr(packed_list, "_PAGE", 4)
    monkeypatch.setattr(packed_list, "_OPEN_PAGES", 1)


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


def random_records(seed):
    rng = random.Random(seed)

    def slots():
        found = NO_SLOTS
        for slot in rng.sample(range(3), rng.randrange(3)):
            tensor = Tensor(
                f"/é\udcff{rng.random()}", rng.choice([0, 2**70]), rng.choice([FLOAT16, FLOAT32]),
                (2, rng.randrange(3)), origin=rng.choice([None, Port("a", slot)]),
                address=rng.randrange(2**40), fortran=rng.random() < 0.5,
            )  # fmt: skip
            found = with_slot(found, slot, rng.choice([tensor, tensor, Unreadable("cut")]))
        return found

    count = rng.randrange(1, 40)
    return [OpRecord(f"op{n}", "Add", f"/{n}", n, slots(), slots()) for n in range(count)]


@pytest.mark.parametrize("seed", range(20))
def test_a_packed_list_equals_its_items(always_packed, seed):
    records = random_records(seed)
    packed = compacted(records, RECORD_PARTS)
    assert isinstance(packed, PackedList)
    assert repr(list(packed)) == repr(records)  # which tells True from 1
    assert [packed[n] for n in range(-len(records), len(records))] == records * 2
    assert packed[3:-1:2] == records[3:-1:2]
    assert list(packed.field("inputs")) == [each.inputs for each in records]
    assert list(pickle.loads(pickle.dumps(packed))) == records
    with pytest.raises(IndexError):
        packed[len(records)]

    def renamed(record, number):
        return record if number % 7 else record._replace(name="new")

    numbers = range(len(records))
    assert list(mapped(renamed, packed, numbers)) == list(map(renamed, records, numbers))
    assert list(packed) == records


def test_a_list_with_gaps_reads_as_a_dict():
    items = ByNumber(["a", None, "c"])
    assert dict(items) == {0: "a", 2: "c"} and len(items) == 2
    assert [items.get(key) for key in (None, -1, 1, 2)] == [None, None, None, "c"]


def test_packing_and_forking_change_no_report(demo, tmp_path, monkeypatch, request):
    def written(name):
        files = opdiff.compare(*demo, tmp_path / name, jobs=2).files
        with open(files["csv"], "rb") as table:
            return table.read(), *((tmp_path / name / f"report.{x}").read_bytes() for x in kinds)

    kinds = "json", "html"
    usual = written("usual")
    request.getfixturevalue("always_packed")
    monkeypatch.setattr(reading, "_WORTH_A_PROCESS", 2)
    monkeypatch.setattr(reports, "_WORTH_A_PROCESS", 0)
    assert written("packed") == usual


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


@pytest.mark.parametrize("outputs", [2, 3, 6])
def test_a_page_may_hold_more_distinct_values_than_a_byte_can_number(monkeypatch, outputs):
    monkeypatch.setattr(packed_list, "LONG", 0)
    shapes = itertools.cycle([(n + 1, 8) for n in range(300)])
    records = [
        OpRecord(
            f"op{n}",
            "T",
            "p",
            n,
            {},
            {k: Tensor("p", 0, FLOAT16, next(shapes)) for k in range(outputs)},
        )
        for n in range(1100)
    ]
    assert list(PackedList(RECORD_PARTS, records)) == records
