import json
import os
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pytest

from opdiff.core.errors import OpdiffError
from opdiff.emulation.builder import Builder
from opdiff.emulation.emulator import Emulator
from opdiff.formats.runs import read_run
from opdiff.frameworks.onnx_model import OnnxModel
from opdiff.tools.dump_config import check_dump_config, dump_config
from tests.emulation.networks import demo
from tests.support import DATA, needs_shared

OUTPUT = ["tail/d", "trans_TransData_3", "trans_Cast_4"]  # which every list holds
GRAPHS = sorted([*DATA.glob("graphs/*"), *DATA.glob("om/*")])


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    build = Builder()
    x = build.add("Relu", "relu", build.add("Conv", "conv", "x", np.ones((16, 3, 1, 1), "f4")))
    for name in ("a", "b", "c", "d"):
        x = build.add("Softmax", f"tail/{name}", x)
    model = OnnxModel(build.model("net", {"x": [1, 3, 4, 4]}, {x: [1, 16, 4, 4]}))
    folder = tmp_path_factory.mktemp("run")
    Emulator(model, {"x": np.ones((1, 3, 4, 4), "f4")}).write_run(folder)
    return folder


WATCHER = {
    "dump_scene": "watcher",
    "dump_mode": "output",
    "dump_list": [{"layer": ["relu"], "watcher_nodes": ["tail/a"]}],
}


def entry(**keys):
    return {"dump_list": [{"model_name": "net", **keys}]}


def faults(tmp_path, run, **changes):
    dump = {"dump_list": [{"model_name": "net"}], "dump_path": str(tmp_path), "dump_mode": "all"}
    (tmp_path / "acl.json").write_text(json.dumps({"dump": dump | changes}))
    return [t for fault, t in check_dump_config(tmp_path / "acl.json", run / "graph.json") if fault]


def test_the_default_dumps_everything_into_a_folder_that_exists(run, tmp_path):
    result = dump_config(run / "graph.json", tmp_path)
    assert json.loads((tmp_path / "acl.json").read_text()) == {
        "dump": {
            "dump_list": [{"model_name": "net"}],
            "dump_path": str(tmp_path / "npu_dumps"),
            "dump_mode": "all",
            "dump_op_switch": "off",
        }
    }
    assert (tmp_path / "npu_dumps").is_dir()
    ops = read_run(run / "npu").ops
    dumped = sum(t.nbytes for op in ops for t in (*op.inputs.values(), *op.outputs.values()))
    assert result.size == (len(ops), dumped, 0)


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        ({"layers": ["tail/[ab]"]}, ["tail/a", "tail/b"]),
        ({"layers": ["relu"]}, ["convrelu"]),
        ({"types": ["conv2d"]}, ["convrelu"]),
        ({"around": ["tail/c"]}, ["tail/b", "tail/c", "tail/d"]),
        ({"around": ["tail/c"], "depth": 0}, ["tail/c"]),
    ],
)
def test_layers_are_chosen_by_pattern_original_type_or_neighbourhood(
    run, tmp_path, choice, expected
):
    assert list(dump_config(run / "graph.json", tmp_path, **choice).layers) == [
        *(name for name in expected if name not in OUTPUT),
        *OUTPUT,
    ]


def test_a_layer_is_listed_for_every_gear_and_the_largest_gives_the_size(tmp_path):
    demo(gears=(1, 4)).write_graph(graph := tmp_path / "graph.json")
    result = dump_config(graph, tmp_path, layers=["pool"], mode="output")
    for name in ("pool", "scores"):  # the one that was chosen, and the output
        assert {f"{name}_ascend_mbatch_batch_{gear}" for gear in (0, 1)} < set(result.layers)
    always = dump_config(graph, tmp_path, layers=["scores"], mode="output").size
    assert result.size.operators == always.operators + 1
    assert result.size.nbytes - always.nbytes == 4 * 32 * 16 * 16 * 2  # 24 channels take 32


def test_a_data_operator_brings_its_consumer(run, tmp_path):
    layers = dump_config(run / "graph.json", tmp_path, layers=["x"]).layers
    assert layers == ("x", "trans_Cast_0", *OUTPUT)
    assert not faults(tmp_path, run, dump_list=[{"model_name": "net", "layer": layers}])


def test_a_mistyped_layer_gets_suggestions(run, tmp_path):
    with pytest.raises(OpdiffError, match="Nearest names: convrelu"):
        dump_config(run / "graph.json", tmp_path, layers=["convrel"])


def test_a_path_on_the_device_is_not_built_here(cli, run, tmp_path):
    path = tmp_path / "board" / "my dump"
    done = cli("dump-config", run / "graph.json", "--dump-path", path, "-out", tmp_path)
    assert f"mkdir -p -- '{path}'" in done.out
    assert not path.parent.exists()


def test_mindspore_lites_pair_of_files_is_checked_through_the_ini(cli, run, tmp_path):
    dump_config(run / "graph.json", tmp_path, target="mindspore-lite")
    ini = tmp_path / "config.ini"
    assert ini.read_text() == f"[ascend_context]\ndump_config_file={tmp_path}/dump.json\n"
    assert cli("dump-config", run / "graph.json", "--check", ini).code == 0
    (tmp_path / "dump.json").write_text('{"dump": {},}')
    done = cli("dump-config", "--check", ini)
    assert done.code == 1 and "dump.json: Line 1" in done.out


def test_tensorflows_lines_run_and_keep_a_path_as_text(cli, run, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    path = str(tmp_path / '数据 "); raise SystemExit #\n😀')
    flags = ("--target", "tensorflow", "--dump-path", path, "--layer", "tail/[ab]")
    npu = SimpleNamespace(parameter_map=defaultdict(SimpleNamespace))
    rewrite = SimpleNamespace(custom_optimizers=SimpleNamespace(add=lambda: npu), OFF=2)
    config = SimpleNamespace(graph_options=SimpleNamespace(rewrite_options=rewrite))
    tf = SimpleNamespace(compat=SimpleNamespace(as_bytes=str.encode))
    exec(cli("dump-config", run / "graph.json", *flags).out, {"config": config, "tf": tf})
    assert npu.parameter_map["dump_path"].s == path.encode()
    assert npu.parameter_map["dump_layer"].s == " ".join(["tail/a", "tail/b", *OUTPUT]).encode()
    assert os.path.isdir(os.environ["DUMP_GRAPH_PATH"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dump_list": [{"model_name": "net.om"}]}, 'the model is called "net"'),
        ({"dump_list": [{"model_name": "net", "layer": ["x"]}]}, "only with a consumer"),
        ({"dump_list": [{"model_name": "net", "layer": ["tail_a"]}]}, "Nearest names: tail/a"),
        ({"dump_list": [{"model_name": "net", "layer": []}]}, "is empty"),
        ({"dump_list": [{"model_name": "net", "layer": "a,b"}]}, "list of names"),
        ({"dump_list": [{"model_name": "net", "layers": ["x"]}]}, 'Did you mean "layer"'),
        ({"dump_list": {}}, "list of objects"),
        ({"dump_mode": "ALL"}, '"dump_mode" is'),
        ({"dump_op_switch": False}, '"on" or "off"'),
        ({"dump_path": "~/dump"}, "nothing expands"),
        ({"dump_path": "/" + "数" * 171}, "512 bytes"),
        ({"dump_data": "statistic"}, '"tensor" or "stats"'),
        ({"dump_level": "L2"}, '"kernel" or "all"'),
        ({"dump_debug": True}, '"on" or "off"'),
        ({"dump_scene": "exception"}, "aic_err_brief_dump"),
        ({"dump_kernel_data": "printf, tensor"}, "' tensor'"),
        ({"dump_step": 3}, "must be a string"),
        *(({"dump_step": x}, "0|3-5") for x in ("5-3", "1-2-3", "1,2", "1|", "0|" * 100 + "0")),
        ({"dump_stats": ["Max"]}, 'needs "dump_data": "stats"'),
        ({"dump_stats": ["max"], "dump_data": "stats"}, "L2norm"),
        ({"dump_stats": [], "dump_data": "stats"}, "missing or empty"),
        ({"dump_debug": "on", "dump_op_switch": "on"}, "together"),
        ({"dump_debug": "on", "dump_scene": "lite_exception"}, "together"),
        ({"dump_debug": "on", "dump_path": ""}, "Give the folder"),
        (entry(watcher_nodes=["relu"]), 'needs "dump_scene": "watcher"'),
        (WATCHER | {"dump_mode": "all"}, 'needs "dump_mode": "output"'),
        (WATCHER | {"dump_list": [{"layer": ["relu"]}]}, '"watcher_nodes" is missing'),
        (WATCHER | entry(watcher_nodes=["relu"]), 'takes no "model_name"'),
        (entry(optype_blacklist=[{"name": "Cast"}]), 'needs "dump_level": "op"'),
        (entry(opname_blacklist=[{"name": "a"}] * 101) | {"dump_level": "op"}, "over 100"),
        (entry(opname_blacklist=[{"name": "a", "pos": "input0"}]), '"pos" must be a list'),
        (entry(opname_range=[{"begin": "relu"}]) | {"dump_level": "op"}, '"end" is missing'),
    ],
)
def test_each_mistake_is_explained(run, tmp_path, changes, message):
    (fault,) = faults(tmp_path, run, **changes)
    assert message in fault


@pytest.mark.parametrize(
    "changes",
    [
        entry(layer=["relu", "conv"]),
        entry(opname_range=[{"begin": "relu", "end": "tail/b"}]) | {"dump_level": "op"},
        entry(optype_blacklist=[{"name": "Cast", "pos": ["input0"]}]) | {"dump_level": "op"},
        WATCHER,
        {"dump_data": "stats", "dump_stats": ["Max", "Negative Inf"]},
        {"dump_step": "0|3-3|5-9", "dump_kernel_data": "printf,tensor"},
        {"dump_op_switch": "on", "dump_list": []},
        {"dump_debug": "on", "dump_list": []},
    ],
)
def test_what_the_runtime_accepts_has_no_fault(run, tmp_path, changes):
    assert faults(tmp_path, run, **changes) == []


def test_a_dump_of_crashes_needs_neither_path_nor_list(cli, tmp_path):
    (tmp_path / "acl.json").write_text('{"dump": {"dump_scene": "aic_err_brief_dump"}}')
    done = cli("dump-config", "--check", tmp_path / "acl.json")
    assert done.code == 0 and "only an operator that crashes" in done.out


def test_a_relative_path_in_the_ini_is_said_to_depend_on_the_folder(run, tmp_path):
    dump_config(run / "graph.json", tmp_path, target="mindspore-lite")
    (tmp_path / "config.ini").write_text("[ascend_context]\ndump_config_file=./dump.json\n")
    ((is_fault, text),) = check_dump_config(tmp_path / "config.ini", run / "graph.json")
    assert not is_fault and "folder where the program starts" in text


@pytest.mark.parametrize(
    "given", [{"steps": "3-3"}, {"steps": "1-2-3"}, {"steps": "5-3"}, {"dump_path": "~/dump"}]
)
def test_nothing_is_written_that_the_adapter_would_reject(given):
    with pytest.raises(OpdiffError, match=next(iter(given.values()))):
        dump_config(target="tensorflow", **given)


@needs_shared
@pytest.mark.parametrize("graph", GRAPHS, ids=lambda path: path.name)
def test_what_is_written_for_a_real_graph_passes_the_check(graph, tmp_path):
    result = dump_config(graph, tmp_path, layers=["*"])
    assert result.size.operators
    assert not any(finding.is_fault for finding in check_dump_config(result.files[0], graph))


@needs_shared
@pytest.mark.parametrize(
    ("path", "code", "message"),
    [
        ("configs/acl_googlenet.json", 1, '"dump_list" is empty'),
        ("configs/acl_handwrite.json", 1, '"dump_list" is empty'),
        ("configs/mindspore_data_dump.json", 0, "MindSpore's own format"),
        ("msprobe/tensor_L0.config.json", 0, "msprobe's format"),
        ("msprobe/statistics_L1.config.json", 0, "saves no tensors"),
    ],
)
def test_public_configurations_are_judged(cli, path, code, message):
    done = cli("dump-config", "--check", DATA / path)
    assert done.code == code and message in done.out
