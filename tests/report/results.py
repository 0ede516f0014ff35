"""Results to report: of the emulated demo network, and made up where only their size matters."""

from dataclasses import replace
from functools import cache

import opdiff
from opdiff.core.result import OpResult
from opdiff.core.series import Cell, Series
from opdiff.emulation import demo_network
from opdiff.emulation.emulator import Emulator
from opdiff.emulation.planting import Fault

HOSTILE = "=1+1</script><img src=x onerror=alert(1)>"
TAIL = Fault("tail", "conv2", 0.1, "zero")
CULPRIT = "conv2relu2"


@cache
def emulator(**options):
    return Emulator(demo_network.network(), {demo_network.INPUT: demo_network.picture()}, **options)


def compared(folder, **options):
    """Compare the run that an emulator wrote into `folder`."""
    options.setdefault("out", folder / "out")
    return opdiff.compare(folder / "npu", folder / "reference", folder / "graph.json", **options)


def enlarged(result, tensors):
    """A chain of operators with long names and one tensor each, which is the costliest kind."""
    model = result.tensor(f"{CULPRIT}:output:0")
    names = [f"bert/encoder/layer_{n}/attention/output/dense/MatMul" for n in range(tensors)]
    ops = [
        OpResult(name, "MatMul", n, n, (name, f"{name}_bias"), tuple(names[n - 1 : n]), "inherits")
        for n, name in enumerate(names)
    ]
    rows = [
        replace(
            model,
            op=name,
            reason=f"The error is {3 + n % 97}%, and 3% is allowed.",
            reference_name=f"{name}_bias:0",
            stats=replace(model.stats, relative_error=0.03 + n / tensors),
        )
        for n, name in enumerate(names)
    ]
    return replace(result, ops=tuple(ops), tensors=tuple(rows), culprits=(), plots=())


def series(result, ranks, steps, first_step):
    """Rank 1 diverges from `first_step` on. Rank 0 could not be compared at step 0."""

    def cell(step, rank):
        folder = f"steps/训练 #1/step{step}/rank{rank}"
        if (step, rank) == (0, 0):
            summary = "Only the actual tree has this run."
            return Cell(rank, HOSTILE, step, "inconclusive", summary, None, None, None, "")
        if rank == 1 and step >= first_step:
            return Cell(
                rank,
                HOSTILE,
                step,
                "diverge",
                result.summary,
                CULPRIT,
                "tail",
                0.3,
                folder,
                typical_error=0.1,
            )
        return Cell(
            rank,
            HOSTILE,
            step,
            "agree",
            "The model agrees.",
            None,
            None,
            1e-3,
            folder,
            typical_error=1e-4,
        )

    cells = tuple(cell(step, rank) for step in range(steps) for rank in range(ranks))
    summary = f"The runs first part at step {first_step}, on rank 1."
    return Series("diverge", summary, cell(first_step, 1), result.culprits, (), "a", "b", cells)
