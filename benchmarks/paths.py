"""opdiff's other paths, which have no vendor counterpart or no target against it.

python -m benchmarks.paths [TABLE ...]
"""

import argparse
import os
import signal
import statistics
import subprocess
import tempfile
from functools import partial
from pathlib import Path
from time import perf_counter, sleep

import numpy as np

import opdiff
from benchmarks import workloads as w
from benchmarks.timing import (
    MIB,
    OPDIFF,
    VENDOR,
    evict,
    files_in,
    heading,
    read_seconds,
    row,
    timed,
)
from opdiff.core import layouts
from opdiff.core.dtypes import BY_NAME
from opdiff.core.tensor import Tensor
from opdiff.core.view import View
from opdiff.engine.workers import workers
from opdiff.metrics.measure import measure

DATA = VENDOR.parents[1] / "data"
LARGE = {"ResNet-50": ("resnet50", 15), "MiniLM": ("minilm", 8)}


def compare(folder, *flags, **options):
    return timed(OPDIFF, "compare", *w.compare_flags(folder), *flags, **options)


def median_seconds(call, repeats=5):
    def once():
        start = perf_counter()
        call()
        return perf_counter() - start

    return statistics.median(once() for _ in range(repeats))


def reading():
    heading("Run", "Cache", "Reading its tensors", "opdiff", "Reading's share")
    for title, model in LARGE.items():
        folder = w.emulated(*model)
        files = files_in(folder / "npu", folder / "reference")
        for cache, before in (("cold", partial(evict, files)), ("warm", lambda: None)):
            read_seconds(files)
            reads = statistics.median(before() or read_seconds(files) for _ in range(3))
            ours = compare(folder, before=before, repeats=3).seconds
            row(title, cache, f"{reads:.2f} s", f"{ours:.2f} s", f"{reads / ours:.0%}")


def faults():
    heading("Run", "Fault", "opdiff", "Against a healthy run")
    for title, model in LARGE.items():
        healthy = compare(w.emulated(*model)).seconds
        for kind in ("tail", "scale", "nan"):
            faulty = compare(w.emulated(*model, kind), codes=(1,))
            row(title, kind, faulty, f"{faulty.seconds / healthy:.2f}×")


def kernels():
    """One thread, on a tensor of 8 Mi elements against a float32 reference."""
    heading("Stored as", "Nanoseconds per element")
    image, volume, filters = (8, 256, 64, 64), (2, 64, 16, 64, 64), (1024, 1024, 3, 3)
    cases = [("NC1HWC0", x.name, image, 1) for x in BY_NAME.values() if x.kind != "opaque"]
    cases += [(x, "float16", image, 1) for x in ("ND", "NHWC", "NC1HWC0_C04", "FRACTAL_NZ")]
    cases += [(x, "float16", volume, 1) for x in ("NDC1HWC0", "FRACTAL_Z_3D")]
    cases += [(x, "float16", filters, 1) for x in ("FRACTAL_Z", "HWCN")]
    cases += [("FRACTAL_Z", "float16", (4096, 256, 3, 3), 16)]
    cases += [("FRACTAL_Z_C04", "float16", (1 << 16, 3, 7, 7), 1)]
    with tempfile.TemporaryDirectory() as folder:

        def on_disk(name, values, layout, dtype, groups=1):
            origin = "NCHW" if values.ndim == 4 else "NCDHW"
            recipe = layouts.design(layout, origin, values.shape, dtype, groups)
            dtype.encode(recipe.pack(values)).tofile(path := os.path.join(folder, name))
            return View(Tensor(path, 0, dtype, recipe.stored_shape), recipe)

        for layout, name, shape, groups in cases:
            values, dtype = 1.5 * np.random.default_rng(0).random(shape, np.float32), BY_NAME[name]
            actual = on_disk("a", values, layout, dtype, groups)
            reference = on_disk(
                "r", values, "ND", BY_NAME["complex64" if "complex" in name else "float32"]
            )
            seconds = median_seconds(partial(measure, actual, reference), 3)
            row(
                f"{name} {layout}{', grouped' * (groups > 1)}", f"{seconds / values.size * 1e9:.1f}"
            )


def commands():
    heading("Work", "opdiff")
    large, small = w.emulated("resnet50", 15), w.emulated("resnet50", 1)
    sides = ["-m", w.emulated("resnet50", 15, "tail") / "npu", "-g", large / "npu"]
    twins = timed(OPDIFF, "compare", *sides, "-out", "{out}", codes=(1,))
    row("NPU against NPU, ResNet-50 with a fault", twins)
    row("`--model`, ResNet-50", compare(large, "--model", large / "model.onnx", repeats=1))
    row("`--model`, ResNet-50 at batch 1", compare(small, "--model", small / "model.onnx"))
    row("`inspect`, ResNet-50's dumps", timed(OPDIFF, "inspect", large / "npu"))
    row("`inspect`, an `.om` file", timed(OPDIFF, "inspect", DATA / "om" / "hh_om.om"))
    graph = w.text_graph(300) / "ge_proto_00001_Build.txt"
    row("`inspect`, a 300 MiB text graph", timed(OPDIFF, "inspect", graph, repeats=1))
    for title, folder in (("ResNet-50", large), ("ResNet-50 at batch 1", small)):
        call = partial(opdiff.compare, folder / "npu", folder / "reference", folder / "graph.json")
        row(f"`opdiff.compare`, {title}, no reports", f"{median_seconds(call):.2f} s")
    with tempfile.TemporaryDirectory() as empty:
        environment = os.environ | {"XDG_CACHE_HOME": empty}
        row("The first run, which compiles", compare(small, env=environment, repeats=1))
    row("Ctrl-C to exit, the slowest of 10", f"{max(interrupted(large)):.2f} s")


def interrupted(folder):
    """Interrupts a long comparison at moments from its start-up to its replays."""
    whole = compare(folder, "--model", folder / "model.onnx", repeats=1).seconds
    for moment in np.geomspace(0.08, 0.7, 10) * whole:
        with tempfile.TemporaryDirectory() as out:
            flags = [*w.compare_flags(folder)[:-1], out, "--model", folder / "model.onnx"]
            process = subprocess.Popen([OPDIFF, "compare", *flags], stderr=subprocess.DEVNULL)
            sleep(moment)
            start = perf_counter()
            process.send_signal(signal.SIGINT)
            assert process.wait() == 130
            yield perf_counter() - start


def scaling():
    heading("Operators", "Elements each", "opdiff")
    for count, *shape in (
        (1000, 1, 16, 8, 8),
        (10_000, 1, 16, 8, 8),
        (4, 8, 256, 56, 56),
        (41, 8, 256, 56, 56),
    ):
        row(f"{count:,}", f"{np.prod(shape):,}", compare(w.chain(count, *shape)))


def many():
    heading("Small operators", "opdiff", "Processor time")
    for count in (10_000, 100_000):
        folder = w.chain(count, 1, 16, 8, 8)
        read_seconds(files_in(folder))
        ours = compare(folder, repeats=1)
        row(f"{count:,}", ours, f"{ours.seconds * ours.cores:.0f} s")


def page():
    import shutil

    from playwright.sync_api import sync_playwright

    from opdiff.api.demo import demo
    from opdiff.report import html_file
    from tests.report.conftest import QUIET
    from tests.report.results import enlarged

    heading("The report page", "Measured")
    folder = w.emulated("resnet50", 15, "tail")
    result = opdiff.compare(folder / "npu", folder / "reference", folder / "graph.json")
    seconds = median_seconds(partial(html_file.page, result))
    row("Writing it for the 3 GiB ResNet-50", f"{seconds * 1000:.0f} ms")
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        path = Path(scratch, "report.html")
        path.write_bytes(html_file.page(enlarged(demo(scratch).result, 50_000)))
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)

        def opening_seconds():
            with browser.new_page(offline=True) as tab:
                start = perf_counter()
                tab.goto(path.as_uri())
                tab.wait_for_selector("table.tensors tbody tr")
                return perf_counter() - start

        seconds = statistics.median(opening_seconds() for _ in range(5))
        row(
            "Opening it for 50,000 tensors", f"{seconds:.1f} s, {path.stat().st_size / MIB:.1f} MiB"
        )


def cluster():
    from distributed import LocalCluster

    heading("On two local Dask workers", "Measured")
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1"}
    with LocalCluster(dashboard_address=None, **options) as local:
        with workers(scheduler=local.scheduler_address) as pool:
            seconds = median_seconds(lambda: list(pool.run([os.getpid] * 1000)), 3)
        row("Overhead per task", f"{seconds:.1f} ms")
        folder = w.emulated("resnet50", 15)
        row("ResNet-50", compare(folder, "--scheduler", local.scheduler_address))


TABLES = {
    table.__name__: table
    for table in (reading, faults, kernels, commands, scaling, many, page, cluster)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    names = f"of {', '.join(TABLES)}; by default all"
    parser.add_argument("tables", nargs="*", help=names)
    for name in parser.parse_args().tables or TABLES:
        TABLES[name]()
