import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from opdiff.api.single_op import compare_op
from opdiff.compat import element_files
from opdiff.core.view import View
from opdiff.tools import element_errors
from tests.formats.samples import numbers, on_device
from tests.pairing.networks import table, tensor, values

INF, NAN = float("inf"), float("nan")


@pytest.fixture
def run(net, cli, tmp_path):
    def run(ours, theirs, *flags, name="a/b", **more):
        net.op(name, "Abs", (), [ours]).golden(name, theirs)
        return cli("compare", *net.flags(), "-op", name, "-out", tmp_path / "out", *flags, **more)

    return run


def read(tmp_path, ending):
    return table(tmp_path / "out" / f"a_b_output_0_{ending}")


def test_a_small_matrix_has_its_own_coordinates_and_every_row_in_the_top_n(run, tmp_path):
    done = run(np.float32([[1, 2], [3, 1e-9]]), np.float32([[1, 0], [1, 2e-9]]))
    assert done.code == 1
    assert read(tmp_path, "0.csv") == [
        ["Index", "D0 D1", "NPUDump", "GroundTruth", "AbsoluteError", "RelativeError"],
        ["0", "0 0", "1.0", "1.0", "0.0", "0.0"],
        ["1", "0 1", "2.0", "0.0", "2.0", "-"],
        ["2", "1 0", "3.0", "1.0", "2.0", "2.0"],
        ["3", "1 1", "1e-9", "2e-9", "1e-9", "0.5"],
    ]
    for kind, order in (("absolute", "2130"), ("relative", "2310")):
        assert [row[0] for row in read(tmp_path, f"{kind}_error_topn.csv")[1:]] == list(order)
    assert "2      1 0    3.0" in done.out


@pytest.mark.parametrize(
    ("ours", "theirs", "largest", "first"),
    [
        (np.uint8([1, 5]), np.uint8([2, 5]), "1.000000", "0"),
        (np.int8([0, 127]), np.int8([0, -128]), "255.000000", "1"),
        (np.int64([2**60 + 1, 1]), np.int64([2**60, 1]), "1.000000", "0"),
        (np.float16([6e4, 1]), np.float16([-6e4, 1]), "120000.000000", "0"),
        (np.float32([INF, 9]), np.float32([1, 1]), "inf", "0"),
        (np.float32([NAN, 9]), np.float32([0, 1]), "inf", "0"),
        (np.float32([1, INF, NAN]), np.float32([2, INF, NAN]), "1.000000", "0"),
        (np.bool_([1, 0]), np.bool_([0, 0]), "1.000000", "0"),
        (np.complex64([3j, 1]), np.complex64([-4, 1]), "5.000000", "0"),
        (np.float32(-5), np.float32(3), "8.000000", "0"),
    ],
)
def test_errors_neither_wrap_nor_hide(run, tmp_path, ours, theirs, largest, first):
    assert run(ours, theirs).code == 1
    assert [f"MaxAbsoluteError:{largest}"] in read(tmp_path, "summary.txt")
    assert read(tmp_path, "absolute_error_topn.csv")[1][0] == first
    assert len(read(tmp_path, "0.csv")) == 1 + ours.size


def test_an_empty_tensor_agrees_and_has_no_rows(run, tmp_path):
    assert run(np.zeros((0, 3), "f4"), np.zeros((0, 3), "f4")).code == 0
    assert np.load(tmp_path / "out/a_b_output_0.npy").shape == (0, 3)


@pytest.mark.parametrize(
    ("layout", "order", "axes"),
    [
        ("NC1HWC0", "NHWC", "N H W C"),
        ("NC1HWC0", "NCHW", "N C H W"),
        ("FRACTAL_Z", "HWCN", "H W C N"),
    ],
)
def test_pieces_and_files_join_into_the_logical_tensor(
    run, tmp_path, monkeypatch, layout, order, axes
):
    monkeypatch.setattr(element_errors, "PIECE", 70)
    monkeypatch.setattr(element_files, "_TABLE_ENTRIES", 20)
    x = numbers(2, 19, 3, 5)
    assert run(on_device(x, layout, order), x, "-ml", 250).code == 0
    files = [read(tmp_path, f"{first}.csv") for first in (0, 250, 500)]
    assert [(len(rows) - 1, rows[0][1]) for rows in files] == [(250, axes), (250, axes), (70, axes)]
    assert [(row[1], float(row[2])) for rows in files for row in rows[1:]] == [
        (" ".join(map(str, place)), value) for place, value in np.ndenumerate(x)
    ]
    np.testing.assert_array_equal(np.load(tmp_path / "out/a_b_output_0.npy"), x, strict=True)


@given(st.lists(st.integers(0, 4), min_size=1, max_size=40), st.integers(1, 9), st.integers(1, 9))
def test_the_worst_elements_are_those_of_a_plain_sort(errors, count, piece):
    extremes = element_errors.Extremes("absolute", count)
    (whole,) = element_errors.walk(View.of(np.float32(errors)), View.of(np.zeros(len(errors))))
    for start in range(0, len(errors), piece):
        extremes.add(whole.take(slice(start, start + piece)))
    expected = sorted(range(len(errors)), key=lambda i: (errors[i], i), reverse=True)[:count]
    assert extremes.worst.position.tolist() == expected
    assert extremes.range == (min(errors), max(errors))


def test_legacy_columns_are_those_of_the_hi3403_manual(run, tmp_path):
    run(np.float32([[[[3]]]]), np.float32([[[[4]]]]), "--columns", "legacy")
    assert read(tmp_path, "0.csv") == [
        ["Index", "N C H W", "Left", "Right", "RelativeError", "AbsoluteError"],
        ["0", "0 0 0 0", "3.0", "4.0", "0.25", "1.0"],
    ]
    assert read(tmp_path, "summary.txt")[1:3] == [["LeftOp:a/b"], ["RightOp:a/b"]]


def test_earlier_results_move_aside_even_if_this_run_writes_fewer_or_fails(run, net, cli, tmp_path):
    out = tmp_path / "out"
    run(values(0), values(0), "-ml", 20)
    (out / "a_b_output_0_notes.csv").write_text("mine")
    run(values(0), values(1), "--ignore_single_op_result")
    assert (len(list(out.glob("*.*"))), len(list(out.glob("earlier/*/*")))) == (5, 7)
    assert run(values(0), values(0, 2, 2)).code == 2
    assert [file.name for file in out.glob("*.*")] == ["a_b_output_0_notes.csv"]
    assert len(list(out.glob("earlier/*/*"))) == 11


def test_an_input_named_like_a_result_stays(cli, tmp_path):
    np.save(ours := tmp_path / "a.npy", values(0))
    np.save(theirs := tmp_path / "a_output_0.npy", values(0))
    done = cli("compare", "-m", ours, "-g", theirs, "-op", "a", "-out", tmp_path)
    assert (done.code, "is an input" in done.err, theirs.exists()) == (2, True, True)


def test_a_long_name_is_shortened_and_listed(net, tmp_path):
    name = "../" + "卷" * 76
    net.op("a", "Abs", (), [values(0)]).golden("a", values(0))
    net.op(name, "Abs", ["a"], [values(0)], origins=["a"], dumped=False)
    (file,) = net.npu.iterdir()
    file.rename(file.with_name(f"A.___{'卷' * 76}.1.1.1"))
    compare_op(net.npu, net.reference, name, net.graph, out := tmp_path / "out")
    listed = dict(table(out / "simple_op_mapping.csv"))
    assert {file.name for file in out.iterdir()} == {*listed, "simple_op_mapping.csv"}
    assert f".._{'卷' * 76}_output_0_summary.txt" in listed.values()


def test_the_tolerance_is_that_of_the_precision_upstream(net, cli, tmp_path):
    x = values(0)
    net.data().op("half", "Abs", ["x"], [x.astype(np.float16)])
    net.op("p", "Abs", ["half"], [x * 1.004]).op("q", "Abs", ["x"], [x * 1.004])
    flags = ["compare", *net.golden("p", x).golden("q", x).flags(), "-out", tmp_path, "-op"]
    assert [cli(*flags, name).code for name in "pq"] == [0, 1]
    assert cli(*flags, "q", "--tolerance", 0.01).code == 0
    assert cli(*flags, "q", prog="msaccucmp").code == 0


def test_two_device_runs_are_compared_without_their_padding(net, other):
    for side, seed in ((net, 0), (other, 1)):
        side.op("a", "Abs", (), [tensor(values(2))], read=[on_device(values(seed), "NC1HWC0")])
    result = compare_op(net.npu, other.npu, "a", input=0)
    assert (result.tensor.verdict, result.tensor.shape) == ("diverge", (1, 3, 4, 5))
    assert result.absolute.high == np.abs(values(0) - values(1)).max()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("-op convrel", "Nearest names: convrelu"),
        ("-op rleu", "Nearest names: relu"),
        ("-op convrelu -o 3", "only input 0, output 0"),
        ("-op convrelu", "No reference for relu:0"),
        ("-op x", "not dumped"),
        ("-op convrelu -i 0 -o 0", "not both"),
        ("-op convrelu -n 0", "-n"),
        ("-op convrelu -ml 1000001", "-ml"),
        ("-op convrelu -map", "cannot go with"),
        ("-o 0", "need an operator"),
    ],
)
def test_a_request_that_cannot_be_met_says_why(net, cli, tmp_path, flags, words):
    net.data(dumped=False)
    net.op("convrelu", "Conv2D", ["x"], [values(1)], originals=("conv", "relu"), origins=["relu"])
    done = cli("compare", *net.flags(), "-out", tmp_path, *flags.split(), prog="msaccucmp")
    assert (done.code, words in done.err) == (2, True), done.err


def test_memory_does_not_grow_with_the_tensor(net, tmp_path, monkeypatch):
    monkeypatch.setattr(element_errors, "PIECE", 1 << 14)
    x = values(0, 4, 32, 128, 256)
    net.op("a", "Abs", (), [on_device(x, "NC1HWC0")]).golden("a", x)
    arguments = (net.npu, net.reference, "a", net.graph, tmp_path / "out")
    compare_op(*arguments, details=False, jobs=1)  # loads the kernels and their buffers
    tracemalloc.start()
    compare_op(*arguments, details=False, jobs=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 3


def test_an_original_nodes_name_means_the_operator_that_it_became(net, cli, tmp_path):
    net.data()
    net.op("fused", "Conv2D", ["x"], [values(1)], originals=("a/conv", "relu"), origins=["relu"])
    net.golden("relu", values(1)).golden("dropout", values(1))
    for name in ("relu", "a/conv", "a_conv"):
        done = cli("compare", *net.flags(), "-out", tmp_path, "-op", name)
        assert (done.code, f"{name} was compiled into fused" in done.out) == (0, True)
    done = cli("compare", *net.flags(), "-out", tmp_path, "-op", "dropout")
    assert (done.code, "removed or folded dropout" in done.err) == (2, True)
