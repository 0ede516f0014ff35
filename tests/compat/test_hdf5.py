import numpy as np
import pytest

from opdiff.compat.runs import read_run
from opdiff.core.errors import OpdiffError
from tests.formats.samples import numbers
from tests.support import extra


def test_each_call_is_a_record_and_strided_storage_is_put_in_order(tmp_path):
    x = numbers(2, 3, dtype="float32")
    with extra("h5py").File(tmp_path / "gpu.h5", "w") as file:

        def add(path, data, attrs=(), **options):
            dataset = file.create_dataset(path, data=data, **options)
            dataset.attrs.update({"Type": 0, "DeviceType": 1, **dict(attrs)})

        add("/Add/10/output/result", x.T.reshape(2, 3), {"Stride": [1, 2]})
        add("/Add/9/input/self", x, {"Stride": [3, 1]})
        add("/Add/9/input/alpha", [1], {"Type": 9})
        add("/Add/9/output/list/0", x.astype(">f4"), compression="gzip")
        (tmp_path / "secret").write_bytes(x.tobytes())
        outside = [(str(tmp_path / "secret"), 0, x.nbytes)]
        add("/Mul/11/output/result", None, shape=(2, 3), dtype="f4", external=outside)
    run = read_run(tmp_path / "gpu.h5")
    assert run.device == "GPU"
    assert [op[:2] for op in run.ops] == [("Add/9", "Add"), ("Add/10", "Add"), ("Mul/11", "Mul")]
    first, second, third = run.ops
    assert (len(first.inputs), run.datasets["Add/9", "output", 0]) == (1, "/Add/9/output/list/0")
    for tensor in (first.inputs[0], first.outputs[0], second.outputs[0]):
        np.testing.assert_array_equal(tensor.read(), x)
    assert "other files" in third.outputs[0].reason


def test_a_file_that_is_not_hdf5_is_refused(tmp_path):
    extra("h5py")
    (tmp_path / "x.h5").write_text("text")
    with pytest.raises(OpdiffError, match="cannot be read as HDF5"):
        read_run(tmp_path / "x.h5")
