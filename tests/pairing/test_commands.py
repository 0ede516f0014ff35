"""The flags of `compare` and `file_compare`, and the right answers where the vendor's are wrong."""

import shutil
import subprocess
import sys

import numpy as np
import pytest

from opdiff.api.compare import compare
from opdiff.api.file_compare import file_compare
from opdiff.cli.main import _parser
from opdiff.core.dtypes import BY_NAME
from opdiff.core.tensor import Tensor
from tests.formats.samples import TIME, dump, on_device
from tests.pairing.networks import Network, table, values

X, Y = values(0), values(1)
INF, NAN = float("inf"), float("nan")


@pytest.fixture
def rows(net, cli, tmp_path):
    """The result table of a run, as a dictionary for each row."""

    def run(*flags, graph=True, code=None):
        shutil.rmtree(out := tmp_path / "out", ignore_errors=True)
        done = cli("compare", *net.flags(graph), "-out", out, *flags)
        assert code in (None, done.code), done
        header, *body = table(next(out.glob("*.csv")))
        return [dict(zip(header, row, strict=True)) for row in body]

    return run


def plug_in(root, name, body):
    (root / "algorithm").mkdir(exist_ok=True)
    (root / f"algorithm/alg_{name}.py").write_text(f"def compare(left, right, args):\n    {body}\n")


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("-o 1 -op a -out b", {"output_tensor": 1, "op_name": "a", "out": "b"}),
        ("--output b --output_tensor=2 -i0", {"out": "b", "output_tensor": 2, "input_tensor": 0}),
        ("--out=b -op=a/b", {"out": "b", "op_name": "a/b"}),
        ("-alg 0 1 -a A:k=v -advisor", {"algorithm": ["0", "1"], "algorithm_options": "A:k=v"}),
        ("-ml 5 -max 6 -map", {"max_line": 5, "max_cmp_size": 6, "mapping": True, "actual": "m"}),
        ("-c a -cf b", {"plugins": "a", "reference_graph": "b"}),
        ("-ffts -f a -overflow_detection", {"ffts": True, "graph": "a", "output_tensor": None}),
        ("-r ,-1,2 -v 1 -p 1 -n 3", {"range": ",-1,2", "post_process": 1, "topn": 3}),
    ],
)
def test_flags_that_begin_alike_are_kept_apart(flags, expected):
    argv = ["compare", "-m", "m", "-g", "g", *flags.split()]
    assert vars(_parser("msaccucmp", argv).parse_args(argv)).items() >= expected.items()


def test_exit_codes_tell_accuracy_for_opdiff_and_only_failure_for_msaccucmp(net, cli, tmp_path):
    net.data(dumped=False).op("a", "Abs", ["x"], [Y])
    for reference, code in ((Y, 0), (X, 1), (Y.reshape(-1), 2)):
        flags = ["compare", *net.golden("a", reference).flags(), "-out", tmp_path / "a b+中"]
        assert [cli(*flags, prog=prog).code for prog in ("opdiff", "msaccucmp")] == [code, 0]
    assert len(list(tmp_path.glob("a b+中/result_*.csv"))) == 6
    assert cli(*flags, "-f", tmp_path / "absent.json", prog="msaccucmp").code == 2


@pytest.mark.parametrize(
    ("ours", "theirs", "cells"),
    [
        (np.float32(1), np.float32(-5), {"CosineSimilarity": "-1.000000", "Shape": "[]"}),
        (np.float32([1e20, 2e20]), np.float32([1e20, 2e20]), {"CosineSimilarity": "1.000000"}),
        (np.float32([1e-20, 0]), np.float32([-1e-20, 0]), {"CosineSimilarity": "-1.000000"}),
        (np.float32([1, 2]), np.float32([0, 0]), {"RelativeEuclideanDistance": "inf"}),
        (np.float32([1, INF]), np.float32([1, INF]), {"MaxAbsoluteError": "0.000000"}),
        (np.float32([1, NAN]), np.float32([1, 2]), {"CosineSimilarity": "nan"}),
        (np.int64([2**24 + 1]), np.int64([2**24]), {"MaxAbsoluteError": "1.000000"}),
        (np.float32([2e-7]), np.float32([0]), {"MaxAbsoluteError": "2.000000e-07"}),
        (np.bool_([1, 0]), np.bool_([1, 1]), {"MeanAbsoluteError": "0.500000"}),
        (np.complex64([1j]), np.complex64([2j]), {"MaxAbsoluteError": "1.000000"}),
        (np.float16([NAN, INF]), np.float32([1, 2]), {"OverFlow": "YES"}),
        (values(0, 4, 6), values(0, 4, 6).astype(">f4"), {"Shape": "[4,6]"}),
    ],
)
def test_cells_that_the_vendor_gets_wrong(net, rows, ours, theirs, cells):
    net.op("a", "Abs", (), [ours]).golden("a", theirs)
    (row,) = rows("-overflow_detection")
    assert row.items() >= cells.items()
    if row["CosineSimilarity"].lower() == "nan":
        assert row["CompareFailReason"]


def test_the_advisor_does_not_pass_a_tensor_without_a_cosine(net, rows, tmp_path):
    net.data().op("a", "Abs", ["x"], [Y * 0]).golden("a", Y)
    rows("-advisor", code=1)
    assert "Operator Index: 1" in (tmp_path / "out/advisor_summary.txt").read_text()


def test_max_needs_no_graph_and_a_range_can_start_at_operator_0(net, rows):
    net.data().op("a", "Abs", ["x"], [np.float32([1, 2, 9])]).golden("a", np.float32([1, 2, 3]))
    assert rows("-max", 2, graph=False)[-1]["MaxAbsoluteError"] == "0.000000"
    assert [row["OpSequence"] for row in rows("-r", "0,0,1")] == ["0"]


def test_a_stray_statistics_file_or_an_unreadable_tensor_costs_nothing_else(net, rows):
    text = Tensor.of(np.uint8([1]))._replace(dtype=BY_NAME["string"])
    net.op("a", "Abs", (), [text, Y]).golden("a:1", Y)
    (net.npu / f"Abs.a.1.0.{TIME + 9}.csv").write_text("Input/Output,Index")
    first, second = rows()
    assert ("string" in first["CompareFailReason"], second["CosineSimilarity"]) == (
        True,
        "1.000000",
    )


def test_names_that_look_like_formulas_stay_text(net, rows):
    net.data("=cmd")
    assert [rows()[0][x] for x in ("NPUDump", "TensorIndex")] == ["'=cmd", "'=cmd:output:0"]


def test_legacy_columns_are_those_of_the_hi3403_manual(net, rows):
    net.data()
    assert ",".join(rows("--columns", "legacy")[0]) == (
        "Index,LeftOp,RightOp,TensorIndex,CosineSimilarity,MaxAbsoluteError,"
        "AccumulatedRelativeError,RelativeEuclideanDistance,KullbackLeiblerDivergence,"
        "StandardDeviation,CompareFailReason"
    )


def test_all_includes_plug_ins_and_one_that_fails_costs_only_its_cells(net, rows, tmp_path):
    plug_in(tmp_path, "Good", "return '=1', ''")
    plug_in(tmp_path, "Bad", "raise SystemExit('no')")
    plug_in(tmp_path, "MaxAbsoluteError", "return args.k, ''")
    net.data()
    (row,) = rows("-c", tmp_path, "-a", "1:k=7", code=0)
    found = [row[x] for x in ("Good", "Bad", "MaxAbsoluteError", "CosineSimilarity")]
    assert found == ["'=1", "NaN", "7", "1.000000"]
    assert "alg_Bad.py" in row["CompareFailReason"]


def test_map_lists_every_operator_when_nothing_pairs_and_reads_no_values(net, rows, monkeypatch):
    net.op("x", "Data", (), [X], dumped=False).op("a", "Abs", ["x"], [Y], dumped=False).npu.mkdir()
    assert [row["NPUDump"] for row in rows("-map", code=0)] == ["x", "a"]
    net.op("b", "Abs", ["a"], [Y]).golden("b", Y)
    monkeypatch.delattr(Tensor, "open")
    assert [row["GroundTruthPath"] != "NaN" for row in rows("-map")] == [False] * 3 + [True]


def test_a_batch_takes_the_last_step_of_each_device_and_reports_the_worst(net, cli, tmp_path):
    for place, value in (("0/net/1/9", X), ("0/net/1/10", Y), ("1/net/1/0", X), ("1/net/2/0", Y)):
        dump(tmp_path / "2024" / place / f"Abs.a.1.0.{TIME}", "a", outputs=[value])
    dump(tmp_path / f"2024/1/stranger/3/0/Abs.b.1.0.{TIME}", "b", outputs=[Y])
    (graphs := tmp_path / "graphs").mkdir()
    shutil.copy(net.op("a", "Abs", (), [Y]).golden("a", Y).graph, graphs)
    shutil.copy(Network(tmp_path / "c").data().graph, graphs / "other.json")
    flags = ["compare", "-g", net.reference, "-f", graphs, "-out", out := tmp_path / "out", "-m"]
    done = cli(*flags, tmp_path / "2024")
    assert (done.code, "none of its graphs" in done.err) == (1, True)
    assert sorted(x.name[:-19] for x in out.glob("*.csv")) == [
        *("0_net_10_result", "1_net_0_result", "1_net_0_result")
    ]
    assert cli(*flags, tmp_path / "2024/0").code == 0
    assert cli(*flags, tmp_path / "2024/0/net/1/9").code == 1
    assert len(list(out.glob("result_*.csv"))) == 1


@pytest.fixture
def files(tmp_path):
    np.save(tmp_path / "x.npy", X)
    np.save(tmp_path / "y.npy", Y)
    np.save(tmp_path / f"relu.0.{TIME}.npy", X)
    outputs = [on_device(Y, "NC1HWC0", origin="bn"), on_device(X, "NC1HWC0", origin="relu")]
    dump(tmp_path / f"Conv2D.conv.1.0.{TIME}", "conv", [X], outputs)
    return lambda name: next(tmp_path.glob(f"{name}.*"))


@pytest.mark.parametrize(
    ("ours", "theirs", "verdict"),
    [
        ("x", "y", "diverge"),
        ("x", "relu", "agree"),
        ("Conv2D", "y", "agree"),
        ("Conv2D", "x", "diverge"),
        ("Conv2D", "relu", "agree"),
        ("relu", "Conv2D", "agree"),
        ("Conv2D", "Conv2D", "agree"),
    ],
)
def test_two_files_answer_each_other_whatever_their_names(files, ours, theirs, verdict):
    sides = files(ours), files(theirs)
    assert (file_compare(*sides).verdict, compare(*sides).verdict) == (verdict, verdict)


def test_file_compare_chooses_a_dumps_tensor_and_explains_mistakes(files, cli, tmp_path):
    flags = ["file_compare", "-m", files("Conv2D"), "-g", files("x")]
    assert [cli(*flags, *more).code for more in ([], ["-i", 0], ["-o", 1])] == [1, 0, 0]
    assert "only output 0, output 1, input 0" in cli(*flags, "-o", 2).err
    np.save(files("x"), X.reshape(3, 20))
    assert "[3,20]" in cli(*flags).err
    np.save(files("x"), X * NAN)
    assert cli("file_compare", "-m", files("x"), "-g", files("x")).code == 2
    assert "is not a file" in cli("file_compare", "-m", tmp_path, "-g", files("x")).err


def test_file_compare_imports_nothing_heavy(files):
    script = (
        "import sys; from opdiff.cli.main import main; main(sys.argv[1:]); "
        "print({'numba', 'polars', 'onnx', 'rich', 'google', 'orjson'} & set(sys.modules))"
    )
    flags = ["file_compare", "-m", files("x"), "-g", files("y")]
    done = subprocess.run([sys.executable, "-c", script, *flags], capture_output=True, check=True)
    assert done.stdout.splitlines()[-1] == b"set()"


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("-s 0,7", "the id 7"),
        ("-s ,", "No operator was selected"),
        ("-r 0,9,1", "last operator id"),
        ("-r 1,2", "start,end,step"),
        ("-alg CosineSim", "Nearest names: CosineSimilarity"),
        ("-a Name:k", "key=value"),
        ("-max -1", "number of elements"),
    ],
)
def test_a_mistaken_flag_is_explained(net, cli, tmp_path, flags, words):
    done = cli("compare", *net.data().flags(), "-out", tmp_path, *flags.split(), prog="msaccucmp")
    assert (done.code, words in done.err) == (2, True), done.err
