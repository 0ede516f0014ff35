"""Statistics dumps, mapping files and loose tensors: seeds, and how to use one."""

import io
import json
import shutil

import numpy as np

from opdiff.api.compare import compare
from opdiff.formats.name_map import read_name_map
from tests.fuzz.capture_targets import PICKLE, read_as, torch_bytes
from tests.summaries.dumps import network
from tests.summaries.test_files import HEADER, NAME, ROW

_CALL = "Module.layers.0.Block.forward.0"
STACK = {
    "0": [[_CALL], ["File /app/net.py, line 7, in forward, \n x"]],
    _CALL: ["File a, line 1, in f"],
}
NAME_MAP = (
    b"a.B: c.D\nBlock:\n  x: [y, z]\nTorch.add.0.forward.input.0: Torch.add.1.forward.input.0\n"
)
BUNDLE = b"\x80\x02}q\x00(X\x01\0\0\0a" + PICKLE[2:-1] + b"X\x01\0\0\0b]q\x02h\x02au."


def _seeds_of(name):
    def seeds(folder):
        home = network(blocks=1).write(folder / "reference") / "step0" / "rank0"
        (home / "stack.json").write_text(json.dumps(STACK))
        shutil.copytree(home, folder / "run")
        return [json.dumps(json.loads((home / name).read_text())).encode()]

    return seeds


def _compared_as(name):
    """The figures go through the whole diagnosis, which must bear any that the reader lets by."""

    def parse(path):
        path.replace(path.parent / "run" / name)
        compare(path.parent / "run", path.parent / "reference", jobs=1)
        compare(path.parent / "reference", path.parent / "run", jobs=1)

    return parse


def _table_seeds(folder):
    for side in ("run", "reference"):
        (folder / side).mkdir()
    np.save(folder / "reference" / "y.0.1700000000000000.npy", np.ones((2, 2), "f4"))
    return [(HEADER + ROW.replace("Output", "Input") + ROW).encode()]


def _in_run(*seeds):
    return lambda folder: (folder / "run").mkdir() or list(seeds)


def _npz(save):
    save(file := io.BytesIO(), a=np.ones((2, 3), "f2"), b=np.arange(4))
    return file.getvalue()


def _safetensors():
    tensor = {"dtype": "F16", "shape": [2, 3], "data_offsets": [0, 12]}
    header = json.dumps({"__metadata__": {}, "a": tensor}).encode()
    return len(header).to_bytes(8, "little") + header + bytes(12)


def _read_bundle(path):
    path.write_bytes(torch_bytes(path.read_bytes()))
    read_as("run/x.pt")(path)


PARSERS = {
    **{
        f"msprobe_{stem}": (_seeds_of(f"{stem}.json"), _compared_as(f"{stem}.json"))
        for stem in ("dump", "construct", "stack")
    },
    "statistics_csv": (_table_seeds, _compared_as(NAME)),
    "name_map": (lambda _: [NAME_MAP], read_name_map),
    "safetensors": (_in_run(_safetensors()), read_as("run/x.safetensors")),
    "npz": (_in_run(_npz(np.savez), _npz(np.savez_compressed)), read_as("run/x.npz")),
    "torch_bundle": (_in_run(BUNDLE), _read_bundle),
}
