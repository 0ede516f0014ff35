"""Small runs to read, and the values in them."""

import numpy as np

from opdiff.core.graph import Port
from opdiff.core.tensor import Tensor
from opdiff.formats import names, v2
from opdiff.formats.runs import read_run


def arrays(folder):
    """Every readable output of the run in `folder`, by `name:slot`."""
    return {
        str(Port(op.name, slot)): tensor.read()
        for op in read_run(folder).ops
        for slot, tensor in op.outputs.items()
        if isinstance(tensor, Tensor)
    }


def files(folder):
    """What NumPy reads from each reference file, by its name without the time."""
    return {path.name.rsplit(".", 2)[0]: np.load(path) for path in folder.glob("*.npy")}


def assert_same_files(folder, golden):
    ours, expected = files(folder), files(golden)
    assert ours.keys() == expected.keys()
    for name, array in expected.items():
        assert (ours[name].shape, ours[name].dtype) == (array.shape, array.dtype), name
        np.testing.assert_allclose(ours[name], array, 1e-5, 1e-6, err_msg=name)


def dump(folder, kind, name, inputs=(), outputs=()):
    """Write one operator's arrays or tensors as a device would."""
    folder.mkdir(parents=True, exist_ok=True)
    task = len(list(folder.iterdir()))
    time = 1_700_000_000_000_000 + task
    sides = ([x if isinstance(x, Tensor) else Tensor.of(x) for x in s] for s in (inputs, outputs))
    v2.write_dump(folder / names.dump_name(kind, name, task, time), name, *sides, time)
