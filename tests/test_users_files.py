"""Files and machines as users really have them."""

import os
import resource
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

import opdiff
from opdiff.core.errors import OpdiffError
from opdiff.core.files import publish, publish_timed, publishing
from opdiff.emulation.planting import Fault
from tests.diagnosis.runs import HandMade, blamed, compared, demo_emulator, half, normal


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faulty")
    demo_emulator().write_run(folder, [Fault("tail", "conv2")])
    compared(folder)  # so that no test below has to compile the kernels
    return folder


def start(folder, out, **options):
    paths = ["-m", folder / "npu", "-g", folder / "reference", "-f", folder / "graph.json"]
    command = [sys.executable, "-m", "opdiff", "compare", *paths, "-out", out]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options)


@pytest.mark.parametrize(
    "locale", [{}, {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}]
)
def test_chinese_names_spaces_and_plus_work_in_any_locale(tmp_path, locale):
    folder, x = tmp_path / "模型 c++ 数据", normal(20, 30)
    run = HandMade(folder).add("输入", "Data", [], half(x))
    run.add("卷积 一+二", "Custom", ["输入"], (half(x * 2)[0], x)).compare()
    process = start(folder, folder / "结果 1", env=os.environ | locale)
    assert (process.communicate()[1], process.returncode) == (b"", 1)
    result = opdiff.load_report(folder / "结果 1" / "report.json")
    assert (blamed(result), result.coverage.compared) == ([("卷积 一+二", "scale")], 2)


def test_links_are_followed(faulty, tmp_path):
    (tmp_path / "npu").symlink_to(faulty / "npu")
    (tmp_path / "graph.json").symlink_to(faulty / "graph.json")
    shutil.copytree(faulty / "reference", tmp_path / "reference", copy_function=os.symlink)
    assert blamed(compared(tmp_path)) == [("conv2relu2", "tail")]


@pytest.mark.parametrize(
    "resave",
    [np.asfortranarray, lambda x: x.astype(">f4"), lambda x: np.asfortranarray(x.astype(">f8"))],
)
def test_fortran_order_and_big_endian_references_give_the_same_result(faulty, tmp_path, resave):
    folder = shutil.copytree(faulty, tmp_path / "copy")
    for path in (folder / "reference").iterdir():
        np.save(path, resave(np.load(path)))
    results = compared(folder), compared(faulty)
    ours, theirs = ([x.stats.relative_error for x in r.tensors if x.stats] for r in results)
    assert ours == pytest.approx(theirs, rel=1e-5)
    assert blamed(results[0]) == blamed(results[1])


def test_a_full_disk_leaves_no_partial_file_and_loses_no_result(faulty, tmp_path):
    def fill_at_10_kib():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))

    compared(faulty, out=tmp_path, tolerance=0.5)
    before = sorted(path.read_bytes() for path in tmp_path.iterdir())
    process = start(faulty, tmp_path, preexec_fn=fill_at_10_kib)
    error = process.communicate()[1].decode()
    assert (process.returncode, "cannot write" in error, "Traceback" in error) == (2, True, False)
    assert sorted(path.read_bytes() for path in tmp_path.iterdir()) == before
    assert not (tmp_path / "report.json").exists()  # it is kept under its time


def test_runs_into_one_folder_at_once_lose_nothing(faulty, tmp_path):
    processes = [start(faulty, tmp_path) for _ in range(3)]
    assert [(x.communicate()[1], x.returncode) for x in processes] == [(b"", 1)] * 3
    assert len(list(tmp_path.glob("result_*.csv"))) == 3
    assert opdiff.load_report(tmp_path / "report.json").verdict == "diverge"
    assert not list(tmp_path.glob(".*"))


def test_writers_that_race_for_one_name_all_keep_their_content(tmp_path):
    from concurrent.futures import ThreadPoolExecutor

    contents = [str(number) for number in range(200)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda content: publish(tmp_path / "a.txt", content), contents))
    assert sorted(path.read_text() for path in tmp_path.iterdir()) == sorted(contents)
    assert (tmp_path / "a.txt").exists()


def test_a_failed_write_keeps_the_earlier_file_under_its_name(tmp_path):
    publish(tmp_path / "a.txt", "earlier")
    with pytest.raises(KeyboardInterrupt), publishing(tmp_path / "a.txt") as draft:
        draft.write_text("half")
        raise KeyboardInterrupt
    assert [(x.name, x.read_text()) for x in tmp_path.iterdir()] == [("a.txt", "earlier")]


def test_a_link_in_the_output_folder_is_not_written_through(tmp_path):
    (tmp_path / "precious").write_text("mine")
    (tmp_path / "report.json").symlink_to(tmp_path / "precious")
    publish(tmp_path / "report.json", "ours")
    assert [(tmp_path / x).read_text() for x in ("precious", "report.json")] == ["mine", "ours"]


def test_results_of_one_second_get_different_names(tmp_path):
    assert len({publish_timed(tmp_path, "result_{time}.csv", "") for _ in range(3)}) == 3


def test_an_output_folder_that_is_a_file_is_refused(faulty, tmp_path):
    (tmp_path / "out").write_text("mine")
    with pytest.raises(OpdiffError, match="output folder"):
        compared(faulty, out=tmp_path / "out")


def test_onnxruntime_is_given_no_telemetry_identity(faulty, tmp_path):
    environment = {"PATH": os.environ["PATH"], "HOME": str(home := tmp_path / "home")}
    home.mkdir()
    flags = [faulty / "model.onnx", "--inputs-from", faulty / "npu", "-out", tmp_path / "out"]
    subprocess.run([sys.executable, "-m", "opdiff", "capture", *flags], env=environment, check=True)
    assert list(home.iterdir()) == []
