"""What is fuzzed. To add a parser, add a row to TARGETS."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from opdiff.core.boxes import read_boxes
from opdiff.core.errors import OpdiffError
from opdiff.core.tensor import Tensor
from opdiff.core.view import View
from opdiff.formats import names, overflow_records
from opdiff.formats.graphs import read_graph, write_graph
from opdiff.formats.runs import read_file, read_run
from opdiff.tools import inspect, relayout
from tests.formats import samples
from tests.formats.samples import TIME, dump, numbers, on_device
from tests.fuzz import capture_targets, summary_targets


class Target(NamedTuple):
    seeds: Callable[[Path], list[bytes]]  # sound inputs, made in a scratch folder
    parse: Callable[[Path], object]  # given a file in that folder; it may raise only OpdiffError

    def run(self, folder: Path, content: bytes) -> None:
        (folder / "input").write_bytes(content)
        with suppress(OpdiffError):
            self.parse(folder / "input")


def read_tensors(*ops):
    for op in ops:
        for role, slot, tensor in inspect.slots_of(op):
            row = inspect.tensor_row(role, slot, tensor, True, None)
            # A tensor that a header was allowed to promise must be there.
            assert not (isinstance(tensor, Tensor) and row.is_damaged), row.problem
            if isinstance(tensor, Tensor):
                with suppress(OpdiffError):
                    plan = relayout.plan(tensor, "NHWC", None, None)
                    list(read_boxes(plan.source, plan.target))


def read_dump(path):
    read_tensors(read_file(path))


def v2_seeds(folder):
    tensors = [
        on_device(numbers(1, 3, 1, 2), "NC1HWC0", origin="a"),
        on_device(numbers(4, 1, 1, 1, dtype="int8"), "FRACTAL_Z", groups=2),
        on_device(numbers(2, 3, dtype="int8"), "FRACTAL_NZ", "ND"),
    ]
    small = [samples.raw("int4", (3,), b"ab")]
    paths = [dump(folder / t.layout, "a/b", small, [t], workspaces=[b"log"]) for t in tensors]
    return [path.read_bytes() for path in paths]


def json_header_seeds(folder):
    output = {"data_type": 1, "format": 40, "shape": {"dim": [1, 2]}, "original_op": {"name": "a"}}
    return [json.dumps({"version": "2.0", "output": [output], "input": []}).encode()]


def read_json_header(path):
    path.write_bytes(samples.v2_bytes(path.read_bytes(), bytes(8)))
    read_dump(path)


def npy_seeds(folder):
    np.save(folder / "seed.npy", numbers(2, 3, dtype=">f4").T)
    return [(folder / "seed.npy").read_bytes()]


def slicing_seeds(folder):
    cases = [(True, [2, 1]), (False, [1, 2]), (False, [2, 2])]
    boxes = [[(0, 1), (0, 2)], [(1, 2), (0, 2)]]
    return [samples.slicing(*case, boxes)["_sgt_json_info"].encode() for case in cases]


def read_slices(path):
    (run := path.parent / "run").mkdir(exist_ok=True)
    output = samples.wire((1, 4), (2, 2), (3, samples.dims(1, 2)), (6, 2))
    header = samples.wire(
        (3, output), (7, samples.wire((1, "_sgt_json_info"), (2, path.read_bytes())))
    )
    for k in (0, 1):
        (run / f"Add.a_lxslice{k}.1.1.{TIME}.4.0.{k}.0").write_bytes(
            samples.v2_bytes(header, b"ab")
        )
    read_tensors(*read_run(run).ops)


def mapping_seeds(folder):
    for name in ("1", "2.npy", f"Add.a.1.1.{TIME}"):
        dump(folder / "run" / name, "a", outputs=[1])
    tails = ["A.a.0.5", "A.a_lxslice1.1.1.5.4.0.1.0", "a.0.5.npy", "A.a.0.0.5.input.0.NCHW.F.npy"]
    return [f"1,{a}\n2.npy,{b}\n".encode() for a in tails for b in tails]


def read_mapping(path):
    path.replace(path.parent / "run" / names.MAPPING)
    read_tensors(*read_run(path.parent / "run").ops)


def atc_json_seeds(folder):
    (folder / "seed").write_text(samples.GE_TEXT)
    write_graph(read_graph(folder / "seed"), folder / "seed.json")
    graph = json.loads((folder / "seed.json").read_bytes())
    return [json.dumps(g).encode() for g in (graph, {"graph": graph["graph"] * 2})]


def walk_graph(path):
    graph = read_graph(path)
    assert len(graph.order) == len(graph.ops)
    for op in graph.ops.values():
        assert all(isinstance(key, str) for key in dict(op.attrs))
        list(inspect.graph_rows(op))


def read_values(path):
    index = inspect.parse_index(path.read_text(errors="replace"))
    with suppress(IndexError):
        inspect.read_slice(View.of(numbers(2, 3, 4)), index)


TARGETS = {
    "v2": Target(v2_seeds, read_dump),
    "json_header": Target(json_header_seeds, read_json_header),
    "v1": Target(lambda _: [samples.board_bytes("a", numbers(2, dtype="f4"))], read_dump),
    "nano": Target(lambda _: [samples.nano_bytes(numbers(2, 3))], read_dump),
    "npy": Target(npy_seeds, read_dump),
    "slices": Target(slicing_seeds, read_slices),
    "mapping": Target(mapping_seeds, read_mapping),
    "overflow": Target(
        lambda _: [samples.old_record(), samples.new_record(1, 1), samples.new_record(3)],
        lambda path: overflow_records.decode(path.read_bytes()),
    ),
    "atc_json": Target(atc_json_seeds, walk_graph),
    "ge_text": Target(lambda _: [samples.GE_TEXT.encode()], walk_graph),
    "om": Target(lambda _: [samples.om_bytes(samples.compressed_model())], walk_graph),
    "slice_notation": Target(lambda _: [b"0,1:-1:2,...", b"[::-1]"], read_values),
    **{name: Target(*row) for name, row in capture_targets.PARSERS.items()},
    **{name: Target(*row) for name, row in summary_targets.PARSERS.items()},
}
