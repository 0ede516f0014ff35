"""The vendor's ten metrics, as its files name and print them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from opdiff.core.dtypes import FLOAT16
from opdiff.core.elements import TensorComparison
from opdiff.core.errors import OpdiffError, nearest
from opdiff.core.layouts import show
from opdiff.core.messages import Message, sentences
from opdiff.core.stats import Stats

NOT_COMPUTED = "NaN"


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


def _relative(stats: Stats, value: float) -> str:
    """Against an all-zero reference, any error is infinitely large."""
    return "inf" if stats.relative_error is None else number(value)


def _moments(stats: Stats) -> str:
    a, r = stats.actual, stats.reference
    return f"({_moment(a.mean)};{_moment(a.std)}),({_moment(r.mean)};{_moment(r.std)})"


METRICS: dict[str, Callable[[Stats], str]] = {
    "CosineSimilarity": lambda s: number(s.cosine),
    "MaxAbsoluteError": lambda s: number(s.max_abs_error),
    "AccumulatedRelativeError": lambda s: _relative(s, s.accumulated_relative_error),
    "RelativeEuclideanDistance": lambda s: _relative(s, s.relative_error or 0.0),
    "KullbackLeiblerDivergence": lambda s: number(s.kl_divergence),
    "StandardDeviation": _moments,
    "MeanAbsoluteError": lambda s: number(s.mean_abs_error),
    "RootMeanSquareError": lambda s: number(s.rms_error),
    "MaxRelativeError": lambda s: _relative(s, s.max_relative_error),
    "MeanRelativeError": lambda s: _relative(s, s.mean_relative_error),
}
LEGACY_METRICS = tuple(METRICS)[:6]
_FROM_SUMMARIES = ("StandardDeviation", "RelativeEuclideanDistance")
FILE_METRICS = (*tuple(METRICS)[:4], *tuple(METRICS)[6:])


def cell(metric: str, stats: Stats | None) -> str:
    if stats is None or (stats.summarised and metric not in _FROM_SUMMARIES):
        return NOT_COMPUTED
    # The finite part's figures would let a script that reads only them pass a broken tensor.
    if stats.nonfinite_mismatches and metric != "StandardDeviation":
        return "nan"
    return METRICS[metric](stats)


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
