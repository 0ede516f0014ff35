"""opdiff beside the vendor's tool: whole processes, default settings, files in the page cache.

python -m benchmarks.speed [WORK ...]
"""

import argparse
from functools import cache
from itertools import chain

from benchmarks import workloads as w
from benchmarks.timing import GIB, OPDIFF, VENDOR, files_in, heading, read_seconds, row, timed


def comparison(folder, *flags):
    return folder, ["compare", *w.compare_flags(folder), *flags]


def emulated(name, batch, with_model=False):
    folder = w.emulated(name, batch)
    return (*comparison(folder), ["--model", folder / "model.onnx"] if with_model else [])


def conversion():
    folder = w.chain(41, 8, 256, 56, 56)
    return folder, ["convert", "-d", folder / "npu", "-f", "NCHW", "-out", "{out}"]


def two_files():
    folder = w.tiny_arrays()
    sides = ["-m", folder / "actual.npy", "-g", folder / "reference.npy"]
    return folder, ["file_compare", *sides, "-out", "{out}"]


def overflow():
    return w.overflow_record(), ["overflow", "-d", w.overflow_record(), "-out", "{out}"]


WORK = {
    "resnet": ("ResNet-50, batch 15", "80×", lambda: emulated("resnet50", 15)),
    "minilm": ("MiniLM, 8 × 250 tokens", "80×", lambda: emulated("minilm", 8)),
    "resnet-model": (
        "ResNet-50, batch 15, `--model`",
        "20×, 512 MiB",
        lambda: emulated("resnet50", 15, with_model=True),
    ),
    "minilm-model": (
        "MiniLM, 8 × 250 tokens, `--model`",
        "20×, 512 MiB",
        lambda: emulated("minilm", 8, with_model=True),
    ),
    "small": ("ResNet-50, batch 1", "12×", lambda: emulated("resnet50", 1)),
    "many": ("10,000 small operators", "40×", lambda: comparison(w.chain(10_000, 1, 16, 8, 8))),
    "single": (
        "`-op`, 2.4 M detail rows",
        "12×",
        lambda: comparison(w.chain(2, 3, 256, 56, 56), "-op", "block0/op1"),
    ),
    "convert": ("`convert -f NCHW`, 1 GiB written", "2×", conversion),
    "files": ("`file_compare`, tiny", "1×", two_files),
    "overflow": ("`overflow`", "", overflow),
    "map": ("`-map`, ResNet-50", "", lambda: comparison(w.emulated("resnet50", 1), "-map")),
    "huge": (
        "One tensor of 256 Mi elements",
        "512 MiB",
        lambda: comparison(w.chain(1, 16, 256, 256, 256)),
    ),
}


@cache
def vendors(*command):
    """It exits 2 whenever a constant has no dump."""
    once = timed(VENDOR, *command, repeats=1, codes=(0, 2))
    return once if once.seconds >= 10 else timed(VENDOR, *command, repeats=5, codes=(0, 2))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("work", nargs="*", help=f"of {', '.join(WORK)}; by default all")
    parser.add_argument("--no-vendor", dest="vendor", action="store_false")
    args = parser.parse_args()
    heading("Work", "GiB", "opdiff", "Cores used", "msaccucmp", "Ratio", "Target")
    for title, target, prepare in map(WORK.get, args.work or WORK):
        folder, command, *more = prepare()  # `more` are flags that the vendor's tool lacks
        our_command = [OPDIFF, *command, *chain(*more)]
        files = [path for path in files_in(folder) if path.suffix != ".onnx"]
        read_seconds(files)
        timed(*our_command, repeats=1)  # compiles the kernels, if this is the first run
        ours, theirs, ratio = timed(*our_command, repeats=9), "", ""
        if args.vendor:
            theirs = vendors(*command)
            ratio = f"{theirs.seconds / ours.seconds:.1f}×"
        size = sum(path.stat().st_size for path in files) / GIB
        row(title, f"{size:.2f}", ours, f"{ours.cores:.1f}", theirs, ratio, target)


if __name__ == "__main__":
    main()
