"""The vendor's ten metrics, as its files name and print them."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from opdiff.core.dtypes import FLOAT16
from opdiff.core.errors import OpdiffError, nearest
from opdiff.core.layouts import show
from opdiff.core.messages import Message, sentences
from opdiff.core.stats import Stats

if TYPE_CHECKING:
    from opdiff.core.elements import TensorComparison

NOT_COMPUTED = "NaN"


def sides(legacy: bool) -> tuple[str, str]:
    return ("LeftOp", "RightOp") if legacy else ("NPUDump", "GroundTruth")


def number(value: float | None) -> str:
    """Six decimals, unless that would hide a non-zero value."""
    if value is None:
        return NOT_COMPUTED
    if -5e-7 <= value <= 5e-7:
        return f"{value:.6e}" if value else "0.000000"
    return f"{value:.6f}"


def _moment(value: float) -> str:
    if -5e-4 < value < 5e-4:
        return f"{value:.3e}" if value else "0.000"
    return f"{value:.3f}"


METRICS = (
    "CosineSimilarity",
    "MaxAbsoluteError",
    "AccumulatedRelativeError",
    "RelativeEuclideanDistance",
    "KullbackLeiblerDivergence",
    "StandardDeviation",
    "MeanAbsoluteError",
    "RootMeanSquareError",
    "MaxRelativeError",
    "MeanRelativeError",
)
LEGACY_METRICS = METRICS[:6]
_FROM_SUMMARIES = ("StandardDeviation", "RelativeEuclideanDistance")
FILE_METRICS = (*METRICS[:4], *METRICS[6:])


def cells(stats: Stats | None) -> list[str]:
    """Those of `METRICS`, in order."""
    if stats is None:
        return [NOT_COMPUTED] * len(METRICS)
    error, a, r = stats.relative_error, stats.actual, stats.reference
    relative = _infinite if error is None else number
    found = [
        number(stats.cosine),
        number(stats.max_abs_error),
        relative(stats.accumulated_relative_error),
        relative(error),
        number(stats.kl_divergence),
        f"({_moment(a.mean)};{_moment(a.std)}),({_moment(r.mean)};{_moment(r.std)})",
        number(stats.mean_abs_error),
        number(stats.rms_error),
        relative(stats.max_relative_error),
        relative(stats.mean_relative_error),
    ]
    # The finite part's figures would let a script that reads only them pass a broken tensor.
    if stats.nonfinite_mismatches:
        found = _only(found, ["StandardDeviation"], "nan")
    return _only(found, _FROM_SUMMARIES, NOT_COMPUTED) if stats.summarised else found


def _infinite(_: float | None) -> str:
    """Against an all-zero reference, any error is infinitely large."""
    return "inf"


def _only(found: list[str], kept: Collection[str], instead: str) -> list[str]:
    return [cell if name in kept else instead for name, cell in zip(METRICS, found, strict=True)]


def cell(metric: str, stats: Stats | None) -> str:
    return cells(stats)[METRICS.index(metric)]


def listing(stats: Stats, metrics: Sequence[str]) -> str:
    return "".join(f"{metric}: {cell(metric, stats)}\n" for metric in metrics)


def overflows(stats: Stats) -> str:
    side = stats.actual
    return "YES" if side.inf or side.nan or side.peak >= FLOAT16.largest else "NO"


def headline(tensor: TensorComparison) -> str:
    return sentences(
        Message(
            "compat.headline",
            verdict=tensor.verdict.upper(),
            name=tensor.name,
            shape=show(tensor.shape),
        ),
        tensor.reason,
    )


def named(word: str, custom: Collection[str]) -> str | None:
    """The metric that a name, in any case, or a number stands for."""
    known = {name.lower(): name for name in (*METRICS, *custom)}
    known |= {str(position): name for position, name in enumerate(METRICS)}
    return word if word in custom else known.get(word.lower())


def choose(
    wanted: Sequence[str | int], usual: Sequence[str], custom: Collection[str]
) -> tuple[list[str], list[str]]:
    """The metrics that `-alg` names or numbers, in its order, and the words that name none."""
    chosen: list[str] = []
    unknown = []
    for word in (word for entry in wanted for word in str(entry).replace(",", " ").split()):
        if word.lower() == "all":
            chosen += [*usual, *custom]
        elif metric := named(word, custom):
            chosen.append(metric)
        else:
            unknown.append(word)
    if not chosen:
        unknown = unknown or ['""']
        raise OpdiffError(
            sentences(
                Message("compat.no_metric", unknown=unknown),
                nearest(unknown[0], (*METRICS, *custom)),
            )
        )
    return list(dict.fromkeys(chosen)), unknown
