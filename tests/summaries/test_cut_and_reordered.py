"""Statistics files that lost their end, and dump.json files that lost their order."""

import json
import random
import shutil

import numpy as np
import pytest

import opdiff
from opdiff.core.errors import OpdiffError
from opdiff.core.graph import Graph, Op, Port, TensorInfo
from opdiff.formats.runs import read_run
from tests.summaries.dumps import blamed, network
from tests.support import DATA

HEADER = "Input/Output,Index,Data Type,Shape,Max Value,Min Value,l2norm\n"
ONE = (TensorInfo(),)
OPS = [
    Op("x", "Data", 0, (), ONE),
    Op("split", "Split", 1, (Port("x", 0),), ONE * 2),
    Op("add", "Add", 2, (Port("split", 0), Port("split", 1)), ONE),
    Op("end", "NetOutput", 3, (Port("add", 0),)),
]
GRAPH = Graph("net", {op.name: op for op in OPS})


def write_statistics(folder, roles=("Input", "Output")):
    folder.mkdir()
    for op in OPS:
        counts = {"Input": len(op.inputs), "Output": len(op.outputs)}
        rows = [f"{x},{n},DT_FLOAT,2x2,4,1,5.47723\n" for x in roles for n in range(counts[x])]
        if rows:
            name = f"{op.type}.{op.name}.{op.id}.0.170000000000000{op.id}.csv"
            (folder / name).write_text(HEADER + "".join(rows))
    return folder


def cuts(folder):
    """Each file in turn, cut at each byte. It is whole again afterwards."""
    for path in sorted(folder.iterdir()):
        whole = path.read_bytes()
        for size in range(len(whole)):
            path.write_bytes(whole[:size])
            yield path.name, size
        path.write_bytes(whole)


@pytest.mark.parametrize("roles", [("Input", "Output"), ("Output",)])
def test_a_statistics_file_cut_at_any_byte_is_inconclusive(tmp_path, roles):
    ours = write_statistics(tmp_path / "a", roles)
    (theirs := tmp_path / "g").mkdir()
    for op in OPS:
        for slot in range(len(op.outputs)):
            np.save(theirs / f"{op.name}.{slot}.1700000000000000.npy", np.float32([[1, 2], [3, 4]]))
    assert opdiff.compare(ours, theirs, GRAPH).verdict == "agree"
    for name, size in cuts(ours):
        result = opdiff.compare(ours, theirs, GRAPH)
        assert (result.verdict, name in result.summary) == ("inconclusive", True), (name, size)


@pytest.mark.parametrize("side", [0, 1])
def test_two_runs_of_statistics_show_each_others_cuts(tmp_path, side):
    sides = [write_statistics(tmp_path / name) for name in "ag"]
    assert opdiff.compare(*sides).verdict == "agree"
    for name, size in cuts(sides[side]):
        if not name.startswith("NetOutput"):  # it only repeats what its producers' files hold
            assert opdiff.compare(*sides).verdict == "inconclusive", (name, size)


def shuffled(items, seed=0):
    return random.Random(seed).sample(items, len(items))


ORDERS = {"reversed": lambda x: x[::-1], "sorted": sorted, "shuffled": shuffled}
REAL = sorted(DATA.glob("msprobe/**/dump.json"))


def rewritten(path, folder, order, only_forward):
    document = json.loads(path.read_text())
    names = [name for name in document["data"] if ".forward" in name or not only_forward]
    document["data"] = {name: document["data"][name] for name in order(names)}
    (folder / "dump.json").write_text(json.dumps(document))
    return folder


@pytest.mark.parametrize("only_forward", [False, True])
@pytest.mark.parametrize("order", ORDERS)
def test_calls_in_another_order_are_refused(tmp_path, order, only_forward):
    made = network().write(tmp_path / "made") / "step0/rank0/dump.json"
    for path in [made, *(x for x in REAL if "stat_" in str(x) and "eps" in str(x))]:
        assert read_run(rewritten(path, tmp_path, list, only_forward) / "dump.json").ops
        with pytest.raises(OpdiffError, match="order of the calls"):
            read_run(rewritten(path, tmp_path, ORDERS[order], only_forward) / "dump.json")


@pytest.mark.skipif(not REAL, reason="needs ../shared")
def test_no_file_that_msprobe_wrote_is_refused():
    assert all(read_run(path.parent).ops for path in REAL)


@pytest.mark.skipif(not REAL, reason="needs ../shared")
@pytest.mark.parametrize("seed", range(2))
def test_the_order_of_all_other_keys_does_not_matter(tmp_path, seed):
    def reordered(pairs):
        is_calls = pairs and ".forward" in pairs[0][0] and isinstance(pairs[0][1], dict)
        return dict(pairs if is_calls else shuffled(pairs, seed))

    ours, theirs = (DATA / f"msprobe/llama/stat_mix_fp32_{x}" for x in ("eps", "reference"))
    for path in (copy := shutil.copytree(ours, tmp_path / "copy")).rglob("*.json"):
        path.write_text(json.dumps(json.loads(path.read_text(), object_pairs_hook=reordered)))
    assert blamed(opdiff.compare(copy, theirs)) == blamed(opdiff.compare(ours, theirs)) != []
