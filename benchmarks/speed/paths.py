"""The paths that are timed: a command line each, and what is asked of it."""

import math
from collections.abc import Callable
from typing import NamedTuple

from benchmarks import workloads as w
from benchmarks.speed import untidy
from benchmarks.workloads import DATA


class Size(NamedTuple):
    images: int
    texts: int
    operators: int
    steps: int
    channels: int  # of the tensors that are converted or listed
    layers: int  # of a PyTorch model; 0 is all


FULL, QUICK = Size(15, 8, 10_000, 250, 256, 0), Size(2, 2, 1000, 25, 16, 2)


class TimedPath(NamedTuple):
    title: str
    command: Callable[[Size], list]  # writes its inputs, if they are not there yet
    has_vendor: bool = False
    goal: str = ""
    code: int = 0  # of exit
    plain: str | None = None  # the path that does the same on tidy, healthy input
    most_against: float = math.inf  # times that path's time
    most_mebibytes: float = math.inf
    cache: str = ""  # "no files" or "no kernels"
    is_python: bool = False
    is_new: bool = False  # the release lacks it


def compare(run, *flags):
    return ["compare", *w.compare_flags(run), *flags]


def with_model(run):
    return compare(run, "--model", run / "model.onnx")


def sides(actual, reference):
    return ["compare", "-m", actual, "-g", reference, "-out", "{out}"]


def resnet(size, *fault):
    return w.emulated("resnet50", size.images, *fault)


def minilm(size):
    return w.emulated("minilm", size.texts)


def small(*fault):
    return w.emulated("resnet50", 1, *fault)


def chain(count):
    return compare(w.chain(count, 1, 16, 8, 8))


def series(size):
    return sides(w.trees(size.steps) / "actual", w.trees(size.steps) / "reference")


def on_model(command, run, *flags):
    return [command, run / "model.onnx", *flags, "-out", "{out}"]


_LLAMA, _LISTING = DATA / "msprobe/llama", DATA / "tfdbg/tf1.15.0-monitored/tensor_name"
_RUNTIME = "--device", "onnxruntime", "--precision", "float16"
_TIDY = {
    "resnet": TimedPath("ResNet-50, batch 15, 3 GiB", lambda x: compare(resnet(x)), True, "80×"),
    "minilm": TimedPath("MiniLM, 8 × 250 tokens, 3 GiB", lambda x: compare(minilm(x)), True, "80×"),
    "resnet-model": TimedPath(
        "ResNet-50, `--model`", lambda x: with_model(resnet(x)), True, "40×", most_mebibytes=512
    ),
    "minilm-model": TimedPath(
        "MiniLM, `--model`", lambda x: with_model(minilm(x)), True, "40×", most_mebibytes=512
    ),
    "cold": TimedPath(
        "ResNet-50, page cache emptied", lambda x: compare(resnet(x)), cache="no files"
    ),
    "small": TimedPath("ResNet-50, batch 1", lambda _: compare(small()), True),
    "small-model": TimedPath("The same, `--model`", lambda _: with_model(small()), True),
    "first": TimedPath(
        "The first run, which compiles", lambda _: compare(small()), goal="5 s", cache="no kernels"
    ),
    "many": TimedPath("10,000 small operators", lambda x: chain(x.operators), True, "40×"),
    "most": TimedPath(
        "100,000 small operators",
        lambda x: chain(10 * x.operators),
        goal="Linear, 640 MiB",
        plain="many",
        most_mebibytes=640,
    ),
    "huge": TimedPath(
        "One tensor of 256 Mi elements",
        lambda x: compare(w.chain(1, 16, x.channels, 256, 256)),
        most_mebibytes=512,
    ),
    "series": TimedPath("250 steps × 8 ranks of one operator", series),
}
_UNTIDY = {
    "unfit": TimedPath(
        "ResNet-50, batch 1, whose weights fit no replay",
        lambda _: compare(untidy.other_weights()),
        True,
        "1.2×",
        plain="small",
        most_against=1.5,
    ),
    "unrelated": TimedPath(
        "ATC's int8 ResNet-50, with unrelated tensors",
        lambda _: compare(untidy.unrelated_tensors()),
        True,
        code=1,
    ),
    "no-graph": TimedPath(
        "ResNet-50, batch 1, with no graph",
        lambda _: sides(w.dumps_in(small()), small() / "reference"),
        code=2,
        plain="small",
    ),
    "wrong-reference": TimedPath(
        "The same with the graph, and another picture's reference",
        lambda _: compare(untidy.wrong_reference()),
        True,
        code=1,
        plain="small",
    ),
    "partial": TimedPath(
        "The same, with the outputs of every fourth operator",
        lambda _: compare(untidy.partial_dump()),
        True,
        plain="small",
    ),
    "faults": TimedPath(
        "The same, with 12 faults",
        lambda _: compare(untidy.many_faults()),
        True,
        code=1,
        plain="small",
    ),
    "faults-model": TimedPath(
        "12 faults, `--model`",
        lambda _: with_model(untidy.many_faults()),
        True,
        code=1,
        plain="small-model",
    ),
    "fault": TimedPath(
        "ResNet-50, batch 15, with a fault near its end",
        lambda x: compare(resnet(x, "tail")),
        goal="1.5×",
        code=1,
        plain="resnet",
        most_against=1.5,
    ),
    "fault-middle": TimedPath(
        "The same, with one in its middle",
        lambda x: compare(untidy.middle_fault(x.images)),
        goal="1.5×",
        code=1,
        plain="resnet",
        most_against=1.5,
    ),
    "twins": TimedPath(
        "The first of those, NPU against NPU",
        lambda x: sides(resnet(x, "tail") / "npu", resnet(x) / "npu"),
        code=1,
        plain="resnet",
    ),
    "int8": TimedPath(
        "ResNet-50 in int8",
        lambda _: compare(untidy.quantised(), "-q", untidy.quantised() / "quant.json"),
        True,
    ),
    "dinov2": TimedPath("DINOv2", lambda _: compare(w.emulated("dinov2", 1)), True),
    "t5": TimedPath(
        "T5's encoder, which overflows, `--model`",
        lambda _: with_model(w.emulated("t5", 1)),
        True,
        code=1,
    ),
    "msprobe": TimedPath(
        "msprobe's statistics, with a fault",
        lambda _: sides(_LLAMA / "stat_mix_fp32_eps", _LLAMA / "stat_mix_fp32_reference"),
        code=1,
    ),
}
_COMMANDS = {
    "op": TimedPath(
        "`compare -op`, 2.4 M detail rows",
        lambda x: compare(w.chain(2, 3, x.channels, 56, 56), "-op", "block0/op1"),
        True,
    ),
    "map": TimedPath("`compare -map`", lambda _: compare(small(), "-map"), True),
    "convert": TimedPath(
        "`convert -f NCHW`, 1 GiB written",
        lambda x: [
            *("convert", "-d", w.chain(41, 8, x.channels, 56, 56) / "npu"),
            *("-f", "NCHW", "-out", "{out}"),
        ],
        True,
    ),
    "file_compare": TimedPath("`file_compare`, tiny", lambda _: w.two_files(), True),
    "overflow": TimedPath(
        "`overflow`", lambda _: ["overflow", "-d", w.overflow_record(), "-out", "{out}"], True
    ),
    "capture": TimedPath(
        "`capture`, ResNet-50, batch 15",
        lambda x: on_model("capture", resnet(x), "--inputs-from", resnet(x) / "npu"),
        most_mebibytes=1536,
    ),
    "emulate": TimedPath(
        "`emulate`, ResNet-50, batch 1",
        lambda _: ["emulate", small() / "model.onnx", *w.input_flags("resnet50")],
    ),
    "run": TimedPath(
        "`run`, ResNet-50, batch 1, on the emulator",
        lambda _: on_model("run", small(), "--device", "emulator", *w.input_flags("resnet50")),
        is_new=True,
    ),
    "run-runtime": TimedPath(
        "`run`, the same on onnxruntime in float16",
        lambda _: on_model("run", small(), *_RUNTIME, *w.input_flags("resnet50")),
        is_new=True,
    ),
    "fix": TimedPath(
        "`fix`, the demo's underflow on the emulator",
        lambda _: [
            *("fix", w.demo() / "tiny_epsilon.onnx", "--input", w.demo() / "input.npy"),
            *("--device", "emulator", "-out", "{out}"),
        ],
        is_new=True,
    ),
    # The release's demo is another job: it neither runs a device nor mends the model.
    "demo": TimedPath("`demo`", lambda _: ["demo", "-out", "{out}"], is_new=True),
    "extract": TimedPath(
        "`extract`", lambda _: ["extract", *with_model(small("tail"))[1:], "-op", "fc"]
    ),
    "report": TimedPath(
        "`report`", lambda _: ["report", untidy.answer() / "report.json", "-out", "{out}"]
    ),
    "inspect": TimedPath("`inspect`, 1 GiB of dumps", lambda x: ["inspect", resnet(x) / "npu"]),
    "inspect-om": TimedPath("`inspect`, an `.om`", lambda _: ["inspect", DATA / "om/hh_om.om"]),
    "inspect-text": TimedPath(
        "`inspect`, a text graph of 64 MiB",
        lambda x: ["inspect", w.text_graph(x.channels // 4) / "ge_proto_00001_Build.txt"],
    ),
    "dump-config": TimedPath(
        "`dump-config`", lambda _: ["dump-config", DATA / "om/hh_om.om", "-out", "{out}"]
    ),
    "tfdbg": TimedPath("`tfdbg`", lambda _: ["tfdbg", _LISTING, "-out", "{out}"]),
    "remove-inplace": TimedPath(
        "`remove-inplace`",
        lambda _: [
            *("remove-inplace", "-i", DATA / "caffe/ResNet-50-deploy.prototxt"),
            *("-o", "{out}/new.prototxt"),
        ],
    ),
}
_PYTHON = {
    name: TimedPath(title, command, is_python=True)
    for name, title, command in (
        ("api", "`opdiff.compare`, ResNet-50, batch 15", lambda x: ["compare", resnet(x)]),
        ("api-small", "The same at batch 1", lambda _: ["compare", small()]),
        (
            "api-many",
            "The same for 10,000 small operators",
            lambda x: ["compare", w.chain(x.operators, 1, 16, 8, 8)],
        ),
        ("api-series", "`opdiff.compare_series`", lambda x: ["compare_series", w.trees(x.steps)]),
        ("api-load", "`opdiff.load`, ResNet-50, batch 1", lambda _: ["load", small()]),
        (
            "cluster",
            "Two local Dask workers, with their start",
            lambda x: ["on_cluster", resnet(x)],
        ),
    )
}
TABLES = {
    "tidy": ("`compare`", _TIDY),
    "untidy": ("`compare`, untidy", _UNTIDY),
    "commands": ("Other commands", _COMMANDS),
    "python": ("From Python", _PYTHON),
}
PATHS = {name: path for _, paths in TABLES.values() for name, path in paths.items()}
