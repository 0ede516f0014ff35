"""The parsers of references and of the small tools' inputs: seeds, and how to read one."""

import io
import json
import zipfile

import numpy as np

from opdiff.core.dtypes import FLOAT16
from opdiff.core.graph import Graph, Op, Port
from opdiff.core.tensor import Tensor
from opdiff.formats import manifest, tf_events, torch_file
from opdiff.formats.acl_config import acl_json
from opdiff.formats.prototxt import parse_network, read_network
from opdiff.formats.recording import recording, unusable
from opdiff.formats.runs import read_run
from opdiff.formats.tfdbg_listing import read_listing
from opdiff.tools import tfdbg
from opdiff.tools.dump_config_check import check_file
from opdiff.tools.remove_inplace import without_inplace
from opdiff.tools.tfdbg import tfdbg_rename
from tests.formats.samples import TIME, wire

DEVICE = "run/_tfdbg_device_,cpu"
GRAPH = Graph(
    "net", {"x": Op("x", "Data"), "ab": Op("ab", "Relu", 1, (Port("x", 0),), originals=("a",))}
)
PROTOTXT = rb"""input: "x" # note
layer { name: "a\x41\101" type: "ReLU" bottom: "x" top: "x" p < d: [1, 2] > }
layers { name: 'x' "1" type: POWER bottom: "x" top: "x" include { phase: TRAIN } }"""
LISTING = b"""3 dumped tensor(s):\n\nt (ms) Size (B) Op type Tensor name
[0.1] 190 _Arg _arg_x_0_0:0\n[0.2] 1.2k Relu a/b:0\n[0.3] 180 _FusedBatchNormEx a_b:1\n"""
# A float16 [2,3] with strides (1,2), after the storage's identity.
PICKLE = (
    b"\x80\x02ctorch._utils\n_rebuild_tensor_v2\n((X\x07\0\0\0storagectorch\nHalfStorage\nq\x01"
    b"X\x01\0\0\x000X\x03\0\0\0cpuK\x06tQK\x00K\x02K\x03\x86K\x01K\x02\x86\x89tR."
)


def read_all(*tensors):
    """A tensor that a header was allowed to promise must be there."""
    for tensor in tensors:
        if isinstance(tensor, Tensor) and tensor.size < 1 << 20:
            assert tensor.read().shape == tensor.shape


def read_as(name):
    def parse(path):
        path.replace(path.parent / name)
        run = read_run(path.parent / "run")
        for op in run.ops:
            read_all(*op.inputs.values(), *op.outputs.values())
        assert not run.graph or len(run.graph.order) == len(run.graph.ops)
        assert not run.graph or isinstance(run.graph.outputs, list)

    return parse


def manifest_seeds(folder):
    with recording(folder / "run", "onnx", "m") as written:
        written.add_arrays("x", "Data", {0: np.ones(2, "f4")})
        written.add("y", "Relu", {1: unusable("text")}, [Port("x", 0)])
        written.notes.append("note")
    content = (folder / "run" / manifest.NAME).read_bytes()
    return [content, content.replace(b"float32", b"float8_e5m2")]


def torch_bytes(pickle=PICKLE):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr("x/data.pkl", pickle)
        archive.writestr("x/data/0", bytes(12))
    return content.getvalue()


def read_torch(path):
    read_all(torch_file.read_tensor(str(path), FLOAT16, (2, 3)))


def read_pickle(path):
    path.write_bytes(torch_bytes(path.read_bytes()))
    read_torch(path)


def msprobe_seeds(folder):
    (files := folder / "run" / "dump_tensor_data").mkdir(parents=True)
    (files / "x.pt").write_bytes(torch_bytes())
    tensor = {
        "type": "torch.Tensor",
        "dtype": "torch.float16",
        "shape": [2, 3],
        "data_name": "x.pt",
    }
    calls = {
        "Module.a.ReLU.forward.0": {"input_args": [tensor, None], "output": [[tensor]]},
        "Module.a.ReLU.parameters_grad.0": {"bias": [tensor | {"data_name": "x.npy"}]},
    }
    return [json.dumps({"task": "tensor", "data": calls}).encode()]


def event():
    tensor = wire((1, 1), (2, wire((2, wire((1, 2))))), (4, bytes(8)))
    return wire((5, wire((1, wire((1, "a"), (8, tensor))))))


def tf_graph_seeds(folder):
    (folder / DEVICE).mkdir(parents=True)
    for name in ("a", "_arg_x_0_0"):
        (folder / DEVICE / f"{name}_0_DebugIdentity_{TIME}").write_bytes(event())
    channel = (5, wire((1, "tensor_name"), (2, wire((2, "e")))))
    nodes = [
        wire((1, "_arg_x_0_0"), (2, "_Arg")),
        wire((1, "s"), (2, "_Send"), (3, "_arg_x_0_0"), channel),
        wire((1, "r"), (2, "_Recv"), channel),
        wire((1, "a"), (2, "_FusedConv2D"), (3, "r:0"), (3, "^s")),
        wire((1, "__dbg_a:1_0_DebugIdentity"), (2, "DebugIdentity"), (3, "a")),
        wire((1, "u"), (2, "ApplyAdam"), (3, "a:1")),
    ]
    return [wire((4, wire(*((1, node) for node in nodes))))]


def rewire(path):
    """Removing in-place layers once leaves nothing for a second time to do."""
    once, _ = without_inplace(read_network(path))
    assert without_inplace(parse_network(once, "once"))[0] == once
    list(read_network(path).wiring())


def listing_seeds(folder):
    (folder / "files").mkdir()
    for name in (f"4.{TIME}", "a_", f"a_b.0.{TIME}"):
        np.save(folder / "files" / name, np.ones(2))
    return [LISTING, f"pt (B) -n 0 -w 3.npy\npt a/b:0 -n 0 -w 4.{TIME}.npy\n".encode()]


def use_listing(path):
    for line in tfdbg.commands(read_listing(path).tensors, TIME).lines:
        assert len(line.split()) == 6 and "/" not in line.split()[-1]
    tfdbg_rename([path], path.parent / "files")


def config_seeds(folder):
    others = [{"common_dump_settings": {"path": "a", "dump_mode": 0, "kernels": [1]}}, {"task": 1}]
    texts = [acl_json("net", ["x", "a", "b"], "/d"), "[ascend_context]\ndump_config_file=./input\n"]
    return [text.encode() for text in (*texts, *map(json.dumps, others))]


PARSERS = {
    "manifest": (manifest_seeds, read_as(f"run/{manifest.NAME}")),
    "msprobe": (msprobe_seeds, read_as("run/dump.json")),
    "torch_zip": (lambda _: [torch_bytes()], read_torch),
    "torch_pickle": (lambda _: [PICKLE], read_pickle),
    "tf_tensor": (lambda _: [event()], lambda path: read_all(tf_events.read_tensor(str(path)))),
    "tf_graph": (tf_graph_seeds, read_as(f"{DEVICE}/_tfdbg_graph_1")),
    "prototxt": (lambda _: [PROTOTXT], rewire),
    "tfdbg_listing": (listing_seeds, use_listing),
    "dump_config": (config_seeds, lambda path: [check_file(path, g) for g in (GRAPH, None)]),
}
