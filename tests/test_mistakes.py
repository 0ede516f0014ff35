"""What newcomers get wrong on the command line. Each mistake is refused, with its fix."""

import shutil

import pytest

import opdiff
from opdiff.api.demo import demo
from opdiff.cli.main import COMMANDS
from opdiff.emulation.builder import Builder
from tests.diagnosis.runs import demo_emulator, emulator_of, normal
from tests.pairing.networks import Network

SIDES = "-m run/npu -g run/reference"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mistakes")
    demo(folder / "run")
    for more_runs in [*folder.glob("run/*/device_run")]:
        shutil.rmtree(more_runs)
    shutil.make_archive(folder / "npu", "gztar", folder / "run/npu")
    shutil.copy(Network(folder / "other").data("image").graph, folder / "other.json")
    return folder


@pytest.fixture(autouse=True)
def among_files(files, monkeypatch):
    monkeypatch.chdir(files)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("", "catch a planted fault"),
        ("compre", "Nearest names: compare"),
        ("compare run/npu run/reference", "opdiff compare -m npu_dumps"),
        (f"compare {SIDES} --tolerence 0.1", "Nearest names: --tolerance"),
        (f"compare {SIDES} -model run/model.onnx", "Nearest names: --model"),
        (f"compare {SIDES} -o result", "The output folder is -out"),
        (f"compare {SIDES} --tolerance 5", "0.05 allows 5%"),
        (f"compare {SIDES} --tolerance five", "give 0.05 or 5%"),
        (f"compare {SIDES} --model run/graph.json", "expected the original model"),
        (f"compare {SIDES} -f other.json", "only 1 of the 22 operators"),
        ("compare -m run/reference -g run/npu -f run/graph.json", "the device's dumps to -m"),
        (f"compare {SIDES} -map --junit j.xml", "cannot go with -op or -map"),
        ("compare -m run/npu --model run/model.onnx --steps 7", "give its own folder"),
        ("compare -m run -g run", "compared with itself"),
        ("compare -m npu.tar.gz -g run/reference", "Unpack it"),
        ("convert -d npu.tar.gz", "Unpack it"),
        ("compare -m run/npu -g run/model.onnx", "opdiff capture"),
        ("compare -m run/npu --model run/model.onnx -out run/npu/result", "a folder outside it"),
        ("capture run/model.onnx --input run/input.npy -out run/npu", "another output folder"),
    ],
)
def test_a_mistake_is_refused_with_its_fix_and_leaves_the_dumps_readable(cli, line, words):
    done = cli(*line.split())
    assert (done.code, words in done.err) == (2, True), done.err
    assert opdiff.compare("run/npu", "run/reference").verdict == "diverge"


def test_a_tolerance_can_be_a_percentage(cli):
    flags = ["compare", *SIDES.split(), "-out", "result", "--tolerance"]
    assert cli(*flags, "5%").code == 1
    assert {t.tolerance for t in opdiff.load_report("result").tensors} == {0.05, None}


def test_the_api_too_refuses_a_tolerance_that_lets_zeros_agree():
    with pytest.raises(opdiff.OpdiffError, match="below 1"):
        opdiff.compare("run/npu", "run/reference", tolerance=5)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"model": "missing.pb"}, "no such file"),
        ({"model": "run/graph.json"}, "expected the original model"),
        ({"model": "run/model.onnx", "use_model": False}, "cannot go with --no-model"),
        ({"max_elements": -1}, "0 for all"),
        ({"id_range": (1, 2)}, "start,end,step"),
        ({"columns": "old"}, "current or legacy"),
    ],
)
@pytest.mark.parametrize(
    "verb", ["compare", "compare_any", "compare_series", "compare_op", "map_tensors", "extract"]
)
def test_every_verb_refuses_what_the_command_refuses(tmp_path, verb, options, words):
    op = {"op": "conv2relu2"} if verb == "compare_op" else {}
    with pytest.raises(opdiff.OpdiffError, match=words):
        getattr(opdiff, verb)("run/npu", "run/reference", out=tmp_path / "out", **op, **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: opdiff.compare("run/npu", model="run/model.onnx", out="run/npu/x"), "outside it"),
        (lambda: opdiff.compare_op("run/npu", "run/reference", "x", select=[1]), "-r or -s"),
        (lambda: opdiff.compare_op("run/npu", "run/reference", "x", junit="j"), "-op or -map"),
        (lambda: opdiff.emulate("run/model.onnx", overflow="wrap"), "saturate or inf"),
        (lambda: opdiff.emulate("run/model.onnx", fusion="none"), "all or basic or off"),
        (lambda: opdiff.emulate("run/model.onnx", dump="both"), "dump cannot be"),
    ],
)
def test_a_verb_refuses_an_argument_that_it_could_not_honour(call, words):
    with pytest.raises(opdiff.OpdiffError, match=words):
        call()


def test_one_name_serves_as_a_list_and_an_empty_path_as_none(tmp_path):
    result = opdiff.compare("run/npu", "run/reference", "", model="", metrics="CosineSimilarity")
    assert not any("No metric" in note for note in result.notes)
    assert "conv2relu2" in opdiff.dump_config("run/graph.json", tmp_path, layers="conv2").layers


def test_another_model_is_not_taken_to_have_confirmed_the_run(tmp_path):
    net = Builder()
    emulator_of(net, [net.add("Relu", "relu", "x")], x=normal(4, 4)).write_run(tmp_path)
    for model, noted in ((tmp_path / "model.onnx", False), ("run/model.onnx", True)):
        sides = (tmp_path / "npu", tmp_path / "reference", tmp_path / "graph.json")
        notes = opdiff.compare(*sides, model=model).notes
        assert any("No operator could be replayed" in note for note in notes) == noted


def test_two_references_compare_even_if_a_graph_is_given(tmp_path):
    for side in "ab":
        demo_emulator().write_run(tmp_path / side)
    paths = ("a/reference", "b/reference", "a/graph.json")
    result = opdiff.compare(*(tmp_path / path for path in paths))
    assert (result.verdict, result.tensor("bn2:output:0").status) == ("agree", "agrees")


@pytest.mark.parametrize(
    ("variables", "flags", "words"),
    [
        ({}, "", "no such file"),
        ({}, "--lang zh", "文件不存在"),
        ({"LANG": "zh_CN.UTF-8"}, "", "文件不存在"),
        ({"LANG": "zh_CN.UTF-8"}, "--lang en", "no such file"),
        ({"LANG": "zh_CN.UTF-8", "LC_MESSAGES": "C"}, "", "no such file"),
        ({"LC_ALL": "zh_TW", "LC_MESSAGES": "C"}, "", "文件不存在"),
        ({"LC_ALL": "", "LC_MESSAGES": "zh_CN"}, "", "文件不存在"),
    ],
)
def test_messages_follow_the_flag_and_then_the_locale(cli, monkeypatch, variables, flags, words):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert words in cli("capture", "missing.onnx", "-out", "x", *flags.split()).err


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_takes_a_language(cli, command):
    assert "会列出所有选项" in cli(command, "--lang", "zh", "--no-such-flag").err


def test_the_language_changes_neither_the_verdicts_word_nor_the_files(cli, tmp_path):
    said, written = {}, {}
    for language in ("en", "zh"):
        out = tmp_path / language
        said[language] = cli("compare", *SIDES.split(), "-out", out, "--lang", language).out
        written[language] = [x.read_bytes() for x in (*out.glob("*.csv"), out / "report.json")]
    assert said["zh"].startswith("DIVERGE") and "已写入" in said["zh"]
    assert written["en"] == written["zh"]
