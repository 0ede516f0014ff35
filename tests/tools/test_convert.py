import os
import pickle
import tracemalloc

import numpy as np
import pytest

from opdiff.compat.plugins import PluginError, find_plugins
from opdiff.core import boxes
from opdiff.core.tensor import Tensor
from opdiff.tools.convert import convert
from tests.formats.samples import TIME, board_bytes, dump, numbers, old_record, on_device, raw
from tests.support import DATA, extra, needs_shared, vendor

NAME = f"Conv2D.net_conv.2.1.{TIME}"
X = numbers(2, 19, 3, 5)
PLUGIN = """
def convert(shape_from, shape_to, array):
    n, c1, h, w, c0 = shape_from
    return -array.reshape(shape_from).transpose(0, 1, 4, 2, 3).reshape(n, c1 * c0, h, w)
"""


def plugin_folder(root, source=PLUGIN, name="NC1HWC0_to_NCHW"):
    (root / "format_convert").mkdir(parents=True, exist_ok=True)
    (root / f"format_convert/convert_{name}.py").write_text(source)
    return root


def contents(folder):
    return {
        file.name: (array.dtype, array.shape, array.tobytes())
        for file in folder.iterdir()
        for array in [np.load(file) if file.suffix == ".npy" else np.fromfile(file, "u1")]
    }


def converted(tmp_path, tensor, **options):
    result = convert(dump(tmp_path / NAME, inputs=[tensor]), tmp_path / "out", **options)
    assert not result.failures
    return np.load(result.files[0])


@pytest.fixture(scope="module")
def dumps(tmp_path_factory):
    root = tmp_path_factory.mktemp("dumps")
    image, filters = on_device(X, "NC1HWC0"), numbers(20, 19, 3, 2)
    others = [np.int64([2**62 + 1]), np.float32(3), [True, False]]
    areas = {"buffers": [b"l1"], "workspaces": [b"log\0\0"]}
    dump(root / "mixed" / NAME, "net/conv", others, [image], **areas)
    dump(root / f"mixed/Add.{'x' * 225}.3.1.{TIME}", outputs=[X])
    dump(
        root / f"mixed/Opdebug.Node_OpDebug.7.1.{TIME}",
        outputs=[raw("int8", (2048,), old_record())],
    )
    dump(root / "a" / NAME, "net/conv", [image, on_device(filters, "FRACTAL_Z")], [image])
    dump(root / "nhwc" / NAME, outputs=[on_device(X.transpose(0, 2, 3, 1), "NC1HWC0", "NHWC")])
    dump(root / "hwcn" / NAME, outputs=[on_device(filters.T, "FRACTAL_Z", "HWCN")])
    dump(root / "nz" / NAME, outputs=[on_device(numbers(2, 17, 33), "FRACTAL_NZ", "ND")])
    dump(root / "3d" / NAME, outputs=[on_device(numbers(1, 17, 2, 3, 2), "NDC1HWC0", "NCDHW")])
    dump(root / "plain" / NAME, outputs=[Tensor.of(filters)._replace(layout="NCHW")])
    dump(root / "padded" / NAME, outputs=[image._replace(origin_shape=None)])
    (dump(root / "bad" / NAME, outputs=[image]).parent / f"Add.b.1.1.{TIME}").write_bytes(b"?" * 99)
    plugin_folder(root / "plugins")
    return root


@needs_shared
@pytest.mark.parametrize(
    "flags",
    [
        "-d @mixed -v 2",
        f"-d @mixed/{NAME},@mixed/Opdebug.Node_OpDebug.7.1.{TIME} -t msnpy",
        f"-d {DATA}/dumps/ConcatV2D.concatv2.0.0.550288648",
        "-d @a -f NCHW",
        "-d @a -f NCHW -t bin",
        "-d @a -f NCHW -t msnpy",
        f"-d @a/{NAME} -f NCHW -i 1",
        f"-d @a/{NAME} -f NHWC -o 0 -s 2,3,5,18",
        f"-d @a/{NAME} -f NCHW -c @plugins",
        "-d @nhwc -f NHWC",
        "-d @hwcn -f HWCN",
        "-d @nz -f ND",
        "-d @3d -f NCDHW",
        "-d @plain -f NHWC",
        "-d @plain -f FRACTAL_Z",
        "-d @padded -f NCHW",
        "-d @bad",
    ],
)
def test_names_and_contents_are_the_vendors(dumps, tmp_path, cli, flags):
    args = [arg.replace("@", f"{dumps}/") for arg in flags.split()]
    vendor("convert", *args, "-out", tmp_path / "theirs")
    cli("convert", *args, "-out", tmp_path / "ours")
    assert contents(tmp_path / "ours") == contents(tmp_path / "theirs") != {}


@needs_shared
def test_bin_files_hold_the_vendors_bytes_but_their_names_keep_the_shape(dumps, tmp_path, cli):
    vendor("convert", "-d", dumps / "nz", "-t", "bin", "-out", tmp_path / "theirs")
    cli("convert", "-d", dumps / "nz", "-t", "bin", "-out", tmp_path / "ours")
    (theirs,) = contents(tmp_path / "theirs").values()
    name = f"{NAME}.output.0.2_3_2_16_16.float16.FRACTAL_NZ.bin"
    assert contents(tmp_path / "ours") == {name: theirs}


@pytest.mark.parametrize("box", [64, 1 << 19])
@pytest.mark.parametrize(
    ("logical", "stored", "target", "axes"),
    [
        (numbers(1, 8, 8, 3), ("NC1HWC0", "NHWC"), "NCHW", (0, 3, 1, 2)),
        (X, ("NC1HWC0", "NCHW"), "NHWC", (0, 2, 3, 1)),
        (X, ("NC1HWC0", "NCHW"), "HWCN", (2, 3, 1, 0)),
        (X, ("NHWC", "NCHW"), "CHWN", (1, 2, 3, 0)),
        (numbers(19), ("NC1HWC0", "NCHW"), "NHWC", (0,)),
        (numbers(2, 3, 5, 7), ("FRACTAL_NZ", "ND"), "ND", (0, 1, 2, 3)),
        (numbers(3, 33, dtype="int8"), ("FRACTAL_NZ", "ND"), "NCHW", (0, 1)),
        (numbers(20), ("FRACTAL_NZ", "ND"), "ND", (0,)),
        (X, ("FRACTAL_Z", "NCHW"), "NHWC", (0, 2, 3, 1)),
        (numbers(64, 1, 2, 3), ("FRACTAL_Z", "NCHW", 64), "HWCN", (2, 3, 1, 0)),
        (numbers(5, 3, 2, 4), ("FRACTAL_Z_C04", "NCHW"), "NCHW", (0, 1, 2, 3)),
        (numbers(1, 3, 2, 4), ("NC1HWC0_C04", "NCHW"), "NCHW", (0, 1, 2, 3)),
        (numbers(3, 17, 2, 4, 5), ("FRACTAL_Z_3D", "NCDHW"), "DHWCN", (2, 3, 4, 1, 0)),
        (numbers(1, 17, 2, 4, 5), ("NDC1HWC0", "NCDHW"), "NDHWC", (0, 2, 3, 4, 1)),
        (numbers(4, 6), ("NC", "ND"), "NCHW", (0, 1)),
    ],
)
def test_layouts_that_the_vendor_gets_wrong_or_lacks(
    tmp_path, monkeypatch, box, logical, stored, target, axes
):
    monkeypatch.setattr(boxes, "BOX_ELEMENTS", box)
    result = converted(tmp_path, on_device(logical, *stored), layout=target)
    np.testing.assert_array_equal(result, logical.transpose(axes), strict=True)


@pytest.mark.parametrize("source", ["NHWC", "NC1HWC0", "FRACTAL_Z"])
@pytest.mark.parametrize("target", ["NC1HWC0", "FRACTAL_Z"])
def test_tiling_in_small_boxes_gives_what_the_device_stores(tmp_path, monkeypatch, source, target):
    monkeypatch.setattr(boxes, "BOX_ELEMENTS", 64)
    x = numbers(35, 37, 2, 3)
    result = converted(tmp_path, on_device(x, source), layout=target)
    np.testing.assert_array_equal(result, on_device(x, target).stored())


def test_no_value_is_lost_in_a_filter_with_many_groups(tmp_path):
    weights = numbers(32, 1, 2, 2)
    tensor = Tensor.of(weights)._replace(layout="NCHW", groups=32)
    result = converted(tmp_path, tensor, layout="FRACTAL_Z")
    assert (result.shape, result[6, 0, 1, 1]) == ((8, 1, 16, 16), weights[17, 0, 1, 0])
    assert np.count_nonzero(result) == weights.size


@pytest.mark.parametrize(
    ("tensor", "expected"),
    [
        (raw("uint1", (5,), [0b10110000]), np.uint8([1, 0, 1, 1, 0])),
        (raw("bfloat16", (1,), [0xC0, 0x3F]), np.float32([1.5])),
        (raw("int4", (3,), [0xF1, 0x07]), np.int8([1, -1, 7])),
        (raw("hifloat8", (3,), [0x08, 0x10, 0xEF]), np.float32([1, 2, -np.inf])),
        (raw("float8_e4m3fn", (1,), [0x7F]), np.float32([np.nan])),
        (raw("float8_e5m2", (1,), [0xFC]), np.float32([-np.inf])),
        (raw("int32", (0, 3), []), np.empty((0, 3), "int32")),
    ],
)
def test_dtypes_that_the_vendor_gets_wrong_or_lacks(tmp_path, tensor, expected):
    np.testing.assert_array_equal(converted(tmp_path, tensor), expected, strict=True)


def test_pt_files_are_pytorchs_also_after_a_change_of_layout(dumps, tmp_path):
    torch = extra("torch")
    (path,) = convert(dumps / "a", tmp_path, file_type="pt", layout="NCHW", output=0).files
    assert path.name == f"{NAME}.output.0.2x19x3x5.pt"
    np.testing.assert_array_equal(torch.load(path, weights_only=True).numpy(), X)


def test_text_gives_back_the_same_values_and_workspaces_become_logs(tmp_path):
    x = np.float32([[1e-30, np.nan, -np.inf], [0.1, 16777215, 3]])
    source = dump(tmp_path / NAME, outputs=[x], workspaces=[b"step 1\n\0\0"])
    text, log = convert(source, tmp_path / "out", file_type="txt").files
    np.testing.assert_array_equal(np.loadtxt(text, "float32"), x)
    assert (log.name, log.read_text()) == (f"{NAME}.0.log", "step 1\n")


def test_a_tree_is_mirrored_and_a_damaged_file_costs_only_itself(tmp_path, cli):
    root = tmp_path / "结果 a+b,c"
    dump(root / "0" / NAME, outputs=[X])
    (root / "0/Relu.board.1.123").write_bytes(board_bytes("board", np.float32([1])))
    cut = dump(root / "1" / NAME, inputs=[X], outputs=[X])
    os.truncate(cut, cut.stat().st_size - 1)
    for _ in range(2):
        done = cli("convert", "-d", root, "-out", root / "out", "-f", "ND")
    assert done.code == 2 and "truncated" in done.err
    assert sorted(str(p.relative_to(root / "out")) for p in root.glob("out/*/*")) == [
        f"0/{NAME}.output.0.2x19x3x5.npy",
        "0/Relu.board.1.123.output.0.1.npy",
        f"1/{NAME}.input.0.2x19x3x5.npy",
    ]
    assert (root / "out/convert_failed_file_list.txt").read_text() == f"{cut},output:0\n"


@pytest.mark.parametrize("op_name", ["../../up", "..\\..\\up", "a/..", "x\n0,y" * 99, "\0"])
def test_an_operators_name_cannot_leave_the_output_folder(tmp_path, op_name):
    source = dump(tmp_path / NAME, op_name, outputs=[X])
    (path,) = convert(source, tmp_path / "a/out", file_type="msnpy").files
    assert path.resolve().parent == tmp_path.resolve() / "a/out"
    assert "\\" not in path.name and path.name.isprintable()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("-f NCWH", "Nearest names: NC"),
        ("-s 1,2", "needs a layout"),
        ("-f NCHW -o 0 -s 1,3,2,2", "cannot hold"),
        ("-o 3", "no output 3"),
        ("-f YUV", "convert_NC1HWC0_to_YUV.py"),
    ],
)
def test_a_request_that_cannot_be_met_says_why(dumps, tmp_path, cli, flags, cause):
    args = ["-d", dumps / "a" / NAME, "-out", tmp_path, *flags.split()]
    done = cli("convert", *args, prog="msaccucmp")
    assert done.code == 2 and cause in done.err


@pytest.mark.parametrize("source", ["1 +", "raise SystemExit", "def convert(a, b, c): return 1"])
def test_a_failing_plugin_costs_only_its_own_tensors(dumps, tmp_path, source):
    plugins = plugin_folder(tmp_path / "plugins", source)
    result = convert(dumps / "a", tmp_path, layout="NCHW", plugins=plugins)
    assert [failure.tensor for failure in result.failures] == ["input:0", "output:0"]
    assert [path.name for path in result.files] == [f"{NAME}.input.1.20x19x3x2.npy"]


def test_a_plugin_makes_a_lazy_plain_tensor_that_pickles(tmp_path):
    plugins, tensor = find_plugins(plugin_folder(tmp_path)), on_device(X, "NC1HWC0")
    plain = pickle.loads(pickle.dumps(plugins.plain_tensor(tensor, "NCHW", X.shape)))
    np.testing.assert_array_equal(plain.read(), -X)
    assert plugins.plain_tensor(tensor, "NHWC", X.shape) is None
    too_large = plugins.plain_tensor(tensor, "NCHW", (2, 99, 3, 5))
    with pytest.raises(PluginError, match="does not hold"):
        too_large.read()


def test_a_plugins_fractions_are_never_cut_to_a_tensors_integers(tmp_path):
    plugins = find_plugins(plugin_folder(tmp_path, PLUGIN.replace("-array", "0.5 * array")))
    tensor = plugins.plain_tensor(on_device(X.astype("int32"), "NC1HWC0"), "NCHW", X.shape)
    with pytest.raises(PluginError, match="int32 cannot hold"):
        tensor.read()


def test_memory_does_not_grow_with_the_tensor(tmp_path):
    source = dump(tmp_path / NAME, outputs=[on_device(np.ones((1, 31, 1024, 1024), "f2"), "NHWC")])
    tracemalloc.start()
    convert(source, tmp_path, layout="NC1HWC0")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < source.stat().st_size / 5


def test_progress_counts_the_files(dumps, tmp_path):
    calls = []
    convert(dumps / "bad", tmp_path, progress=lambda *counts: calls.append(counts))
    assert calls == [(1, 2), (2, 2)]


@pytest.mark.parametrize("layout", ["NC1HWC0", "NHWC", "FRACTAL_Z"])
def test_a_file_whose_room_was_reserved_holds_only_its_array(tmp_path, layout):
    values = np.random.default_rng(0).standard_normal((3, 35, 41, 43)).astype(np.float16)
    tensor = on_device(values, layout)
    found = converted(tmp_path, tensor, layout="NCHW")
    np.testing.assert_array_equal(found, values, strict=True)
    (file,) = (tmp_path / "out").iterdir()
    assert file.stat().st_size == 128 + values.nbytes
