import json
import re
import tracemalloc

import numpy as np
import pytest

from opdiff.core.dtypes import FLOAT16
from opdiff.core.errors import OpdiffError
from opdiff.core.graph import Graph, Op, Port, TensorInfo
from opdiff.formats import atc_json, ge_text
from opdiff.formats.graphs import read_graph, write_graph
from opdiff.formats.runs import read_run
from tests.formats.samples import (
    GE_TEXT,
    TIME,
    compressed_model,
    dump,
    numbers,
    om_bytes,
    on_device,
)
from tests.support import DATA, needs_shared, vendor


@pytest.fixture
def read(tmp_path):
    def read_content(content, **options):
        (tmp_path / "g").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_graph(tmp_path / "g", **options)

    return read_content


def chains(**graphs):
    """ATC JSON of graphs in which each operator feeds the next."""
    listed = [
        {
            "name": graph,
            "op": [
                {"name": name, "type": "Relu", "input": [f"{ops[k - 1]}:0"] * bool(k)}
                for k, name in enumerate(ops)
            ],
        }
        for graph, ops in graphs.items()
    ]
    return json.dumps({"graph": listed})


def run_of(folder, *ops):
    for op in ops:
        dump(folder / f"Relu.{op}.1.1.{TIME}", op, outputs=[1])
    return read_run(folder)


@needs_shared
@pytest.mark.parametrize(
    ("file", "count"),
    [
        ("graphs/resnet50_om_model.json", 224),
        ("graphs/resnet-50_v1_quantized.json", 229),
        ("graphs/test.om.json", 132),
        ("graphs/model.json", 19),
        ("graphs/ge_proto_00001_AfterInsertEventNodes.txt", 467),
        ("graphs/ge_proto_00002_AfterInsertEventNodes.txt", 1),
        ("om/a3c_pong_model.om", 25),
        ("om/hh_om.om", 46),
    ],
)
def test_every_real_graph_is_closed_and_survives_rewriting(tmp_path, file, count):
    graph = read_graph(DATA / file)
    assert len(graph.ops) == count
    for op in graph.ops.values():
        assert len(op.input_infos) == len(op.inputs)
        assert all(slot < len(graph.ops[name].outputs) for name, slot in op.inputs)
    write_graph(graph, tmp_path / "copy.json")
    assert read_graph(tmp_path / "copy.json").ops == {
        name: op._replace(value=None) for name, op in graph.ops.items()
    }


@needs_shared
def test_real_operators_have_their_origins_and_attributes():
    conv = read_graph(DATA / "graphs/resnet50_om_model.json").ops["conv1conv1_relu"]
    assert conv.originals == ("conv1_0_quant_layer", "conv1", "conv1_dequant_layer", "conv1_relu")
    assert conv.outputs[0] == TensorInfo(
        FLOAT16, "NC1HWC0", (1, 4, 112, 112, 16), Port("conv1_relu", 0), "NCHW", (1, 64, 112, 112)
    )
    leaky = read_graph(DATA / "graphs/test.om.json").ops["LeakyRelu_54"]
    assert leaky.attrs["negative_slope"] == pytest.approx(0.01)
    compiled = read_graph(DATA / "om/hh_om.om").ops["recognition/d_h1/Conv2D"]
    assert compiled.attrs["strides"] == [1, 2, 2, 1]
    assert compiled.outputs[0].origin == Port("recognition/d_h1/add", 0)


@needs_shared
def test_remembered_blocks_give_what_plain_parsing_gives(monkeypatch):
    path = DATA / "graphs/ge_proto_00001_AfterInsertEventNodes.txt"
    remembered = read_graph(path)
    monkeypatch.setattr(ge_text, "_BLOCK_REMEMBERED", 0)
    monkeypatch.setattr(ge_text, "_CHUNK", 10_000)
    assert read_graph(path).ops == remembered.ops


@needs_shared
def test_the_vendor_pairs_and_unpacks_what_we_write(tmp_path):
    x = numbers(1, 3, 2, 2)
    info = TensorInfo(FLOAT16, "NC1HWC0", (1, 1, 2, 2, 16), Port("relu", 0), "NCHW", x.shape)
    op = Op("a/b", "Conv2D", 1, outputs=(info,), originals=("conv", "relu"), attrs={"alpha": 0.5})
    write_graph(Graph("net", {op.name: op}), tmp_path / "g.json")
    dump(tmp_path / f"m/Conv2D.a_b.1.1.{TIME}", "a/b", outputs=[on_device(x, "NC1HWC0")])
    (tmp_path / "g").mkdir()
    np.save(tmp_path / f"g/relu.0.{TIME}.npy", x.astype("f4") + 0.25)
    sides = ["-m", tmp_path / "m", "-g", tmp_path / "g", "-f", tmp_path / "g.json"]
    vendor("compare", *sides, "-alg", 1, "-out", tmp_path)
    assert 'a/b:output:0,"[1,3,2,2]",0.250000' in next(tmp_path.glob("result*")).read_text()


@pytest.mark.parametrize(
    "text",
    [
        GE_TEXT,
        "\ufeff" + GE_TEXT.replace("\n", "\r\n"),
        re.sub(r"\s+", " ", GE_TEXT),
        re.sub(r"(?m)^ +", "", GE_TEXT),
        "# saved by hand\n" + GE_TEXT.replace("  ", "\t").replace("{\n", "{ # }\n"),
        GE_TEXT.replace(r"\001", r"\001" * 3_000_000),
    ],
    ids=["plain", "windows", "one line", "unindented", "comments", "huge weights"],
)
def test_ge_text_is_read_however_it_is_laid_out(read, text):
    graph = read(text)
    op = graph.ops["卷积:1"]
    assert (graph.name, graph.graph_names, len(graph.ops)) == ("net", ("main",), 2)
    assert (op.id, op.inputs, op.originals) == (7, (Port("x", 0),), ("conv", "激活"))
    assert op.outputs == (TensorInfo(FLOAT16, "ND", (-1, 8), Port("激活", 0)),)
    assert (op.attrs["epsilon"], op.attrs["transpose_x1"]) == (1e-5, False)


def test_descriptors_of_unconnected_inputs_are_dropped_and_bare_outputs_keep_their_place(read):
    op = {
        "name": "c",
        "type": "Add",
        "attr": [None, {"key": 5, "value": {"i": 1}}],
        "input": ["a:b:1", "", "d:0", "e:-1"],
        "input_desc": [{"layout": "ND"}, {"layout": "FORMAT_RESERVED"}, {"layout": "NCHW"}],
        "output_desc": [None, {"attr": [{"key": "_datadump_origin_name", "value": {"s": "o"}}]}],
    }
    op = read(json.dumps({"graph": [{"op": [op]}]})).ops["c"]
    assert (op.inputs, dict(op.attrs)) == ((Port("a:b", 1), Port("d", 0)), {})
    assert [info.layout for info in op.input_infos] == ["ND", "NCHW"]
    assert [info.origin for info in op.outputs] == [None, Port("o", 1)]


@pytest.mark.parametrize("wide", [False, True])
def test_compressed_attributes_of_a_compiled_model_are_expanded(read, wide):
    op = read(om_bytes(compressed_model(), wide)).ops["convrelu"]
    assert (op.originals, op.attrs["strides"]) == (("conv", "relu"), [1, 0])
    assert op.outputs[0] == TensorInfo(FLOAT16, "ND", (1, 8), Port("relu", 0))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"PICO" + bytes(300), "Hi3403.*atc --mode=1"),
        (om_bytes(compressed_model(), encrypted=True), "encrypted"),
        (om_bytes(compressed_model())[:-5], "truncated"),
        (GE_TEXT[:-3], "truncated"),
        (GE_TEXT.replace("id: 7", "id = 7"), "line 45 "),
        (chains(g="ab")[:-3], "not valid JSON"),
        ('{"graph": [{"op": [{"name": "a"}]}]}', "operator a .* lacks 'type'"),
        ('{"dump": {}}', 'no "graph"'),
        ("", "no graph"),
    ],
    ids=lambda value: value if len(value) < 30 else "",
)
def test_a_bad_graph_is_refused_with_its_cause(read, content, cause):
    with pytest.raises(OpdiffError, match=f"/g: .*{cause}"):
        read(content)


def test_slices_become_one_operator_unless_kept_apart(read):
    text = chains(g=["x", "p_sgt_graph_1/a_lxslice0", "p_sgt_graph_1/a_lxslice1", "y"])
    merged = read(text)
    assert [*merged.ops] == ["x", "a", "y"]
    assert merged.ops["y"].inputs == (Port("a", 0),)
    assert len(read(text, merge_slices=False).ops) == 4


def test_equal_names_in_subgraphs_keep_their_own_edges(read, tmp_path):
    text = chains(then=["in", "neg", "out"], otherwise=["in", "abs", "out"])
    ops = read(text, run=run_of(tmp_path / "run", "abs", "out")).ops
    assert len(ops) == 6
    assert ops["out"].inputs == (Port("abs", 0),)
    assert ops["neg"].inputs == (Port("then/in", 0),)
    assert ops["then/out"].original_names == ("out",)


def test_of_a_folders_graphs_the_one_with_the_dumped_operators_is_picked(tmp_path):
    run, folder = run_of(tmp_path / "run", "x", "y"), tmp_path / "graphs"
    folder.mkdir()
    (folder / "acl.json").write_text('{"dump": {}}')
    for name, ops in {
        "1_PreRun": "xy",
        "2_Build": "ab",
        "10_Build": "xyz",
        "11_Build": "x",
    }.items():
        listed = "".join(f'op {{ name: "{op}" type: "Relu" }}' for op in ops)
        (folder / f"ge_proto_{name}.txt").write_text(f"graph {{ {listed} }}")
    assert read_graph(folder, run).path.endswith("10_Build.txt")
    with pytest.raises(OpdiffError, match="none of its graphs"):
        read_graph(folder, run_of(tmp_path / "other", "q"))
    (folder / "rival.json").write_text(chains(g="xyw"))
    with pytest.raises(OpdiffError, match="several of its graphs"):
        read_graph(folder, run)
    (folder / "rival.json").unlink()
    (folder / "ge_proto_10_Build.txt").write_text("graph { op {")
    with pytest.raises(OpdiffError, match=r"10_Build\.txt: it is truncated"):
        read_graph(folder, run)


@needs_shared
@pytest.mark.parametrize("name", ["resnet50_om_model.json", "resnet-50_v1_quantized.json"])
def test_a_large_graph_is_read_alike_and_never_held_whole(monkeypatch, name):
    path = next(DATA.rglob(name))
    whole = read_graph(path)
    monkeypatch.setattr(atc_json, "_LARGE", 0)
    tracemalloc.start()
    try:
        assert read_graph(path) == whole
        assert tracemalloc.get_traced_memory()[1] < 4 * path.stat().st_size
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"graph": [{"op": [{"name": "a", "type": "Relu", "input": ["b"]}]}]}', "operator a"),
        ('{"graph": [{"op": [{"name": "a", "ty', "JSON"),
        ("[" * 100_000, "JSON"),
    ],
    ids=["edge", "cut", "deep"],
)
def test_a_large_bad_graph_is_refused_with_its_cause(read, monkeypatch, content, cause):
    monkeypatch.setattr(atc_json, "_LARGE", 0)
    with pytest.raises(OpdiffError, match=cause):
        read(content)
