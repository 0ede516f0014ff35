"""What a model's output is, and what its users would measure on it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

import numpy as np

from opdiff.core import thresholds
from opdiff.core.dtypes import FLOAT16, Array
from opdiff.core.errors import OpdiffError, nearest
from opdiff.core.messages import Message, sentences
from opdiff.core.quality import OUTPUT_KINDS, OutputKind, OutputQuality, combined

_SOFTMAXES = frozenset({"Softmax", "SoftmaxV2", "LogSoftmax", "LogSoftmaxV2"})
_TOP = 5
_FLOAT16_SPACING = float(np.finfo(np.float16).eps)
_MOST_BOXES = 1 << 13  # in one image; matching them takes their number squared


def checked_kinds(
    kinds: Mapping[str, str] | None, names: Iterable[str] | None = None
) -> dict[str, OutputKind]:
    """Check `--output-kind`, whose names must be among `names`. The name "" means every output."""
    known, found = None if names is None else list(names), {}
    for name, text in (kinds or {}).items():
        kind = next((each for each in OUTPUT_KINDS if each == text.strip().lower()), None)
        if kind is None:
            raise OpdiffError(Message("quality.bad_kind", kind=text, choices=OUTPUT_KINDS))
        if name and known is not None and name not in known:
            unknown = Message("quality.no_output", name=name, names=known)
            raise OpdiffError(sentences(unknown, nearest(name, known)))
        found[name] = kind
    return found


def inferred_kind(reference: Array, types: Iterable[str], names: Iterable[str]) -> OutputKind:
    """An output's kind, where that is plain. `types` are of the operator that made it."""
    if reference.dtype.kind != "f" or not reference.size or not np.isfinite(reference).all():
        return "values"
    is_image = reference.ndim == 4 and min(reference.shape[1:]) > 1
    if is_image:
        return "class_map" if are_probabilities(reference, 1) else "values"
    rows = _rows(reference)
    if rows.shape[1] < 2:
        return "values"
    is_named = any(name.lower().endswith("logits") for name in names)
    if is_named or not _SOFTMAXES.isdisjoint(types) or are_probabilities(rows, 1):
        return "scores"
    is_wide = rows.shape[1] >= thresholds.EMBEDDING_WIDTH
    return "embedding" if is_wide and _is_one(np.linalg.norm(rows, axis=1)) else "values"


def are_probabilities(values: Array, axis: int) -> bool:
    return bool(values.min() >= 0 and _is_one(values.sum(axis, np.float64)))


def _is_one(values: Array) -> bool:
    return bool(np.abs(values - 1).max() < thresholds.FLOORS * FLOAT16.roundoff)


def quality_of(
    name: str, kind: OutputKind, actual: Array, reference: Array
) -> OutputQuality | None:
    """Measure what its users would. None for plain values, or for shapes that do not allow it."""
    if kind == "values" or (
        kind != "boxes" and (actual.shape != reference.shape or not actual.size)
    ):
        return None
    if kind == "boxes" and (reference.ndim < 2 or min(actual.shape[-1], reference.shape[-1]) < 4):
        raise OpdiffError(Message("quality.not_boxes", name=name, shape=list(reference.shape)))
    alone = 2 if kind in ("boxes", "class_map") else 1  # the rank of one sample, at least
    is_batch = reference.ndim > alone and actual.shape[:1] == reference.shape[:1]
    pairs = zip(actual, reference, strict=True) if is_batch else [(actual, reference)]
    samples = []
    with np.errstate(all="ignore"):
        for ours, theirs in pairs:
            ours, theirs = (np.asarray(side, np.float64) for side in (ours, theirs))
            counts = _MEASURES[kind](np.nan_to_num(ours, nan=-np.inf), theirs)
            count, changed, _, extra, _ = counts
            is_aligned = kind != "boxes" and theirs.any()
            error = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs) if is_aligned else 0
            worst = (changed + extra) / max(count, 1) + float(np.fmin(error, 1))
            samples.append(OutputQuality(name, kind, *counts, 0, worst))
    return combined(samples, range(len(samples))) if samples else None


def spoiled(quality: OutputQuality | None) -> str | None:
    """The quality in words, if too many decisions changed."""
    is_spoiled = quality and are_many(quality.changed + quality.extra, quality.count)
    return quality.words if quality and is_spoiled else None


def are_many(changed: int, count: int) -> bool:
    """Whether so many changed decisions spoil a result. One may always change."""
    return changed > max(thresholds.CHANGED_DECISIONS * count, 1)


_Counts = tuple[int, int, int, int, float | None]


def _rows(values: Array) -> Array:
    """Rows along the last real axis. Devices pad shapes with axes of size 1."""
    return values.reshape(-1, next((n for n in values.shape[::-1] if n > 1), 1))


def _scores(actual: Array, reference: Array) -> _Counts:
    ours, theirs = _rows(actual), _rows(reference)
    best = theirs.max(1)
    chosen = np.take_along_axis(theirs, ours.argmax(1)[:, None], 1)[:, 0]
    # Classes that float16 cannot tell apart are equally right.
    changed = best - chosen > _FLOAT16_SPACING * np.abs(best)
    deserved = np.take_along_axis(ours, theirs.argmax(1)[:, None], 1)
    outside = changed & ((ours >= deserved).sum(1) > _TOP)
    return len(ours), int(changed.sum()), int(outside.sum()), 0, None


def _class_map(actual: Array, reference: Array) -> _Counts:
    """Count the changed pixels, from scores with the classes first or from the classes."""
    if reference.ndim > 2 and len(reference) > 1:
        count, changed, *_ = _scores(*(x.reshape(len(x), -1).T for x in (actual, reference)))
        return count, changed, 0, 0, None
    if not np.array_equal(reference, np.rint(reference)):  # one class, as a probability or a logit
        middle = 0.5 if reference.min() >= 0 and reference.max() <= 1 else 0.0
        actual, reference = actual > middle, reference > middle
    return reference.size, int(np.count_nonzero(actual != reference)), 0, 0, None


def _boxes(actual: Array, reference: Array) -> _Counts:
    """Count the boxes that the two sides do not share.

    Rows of x1, y1, x2, y2, then perhaps a score and a class. Empty boxes are padding.
    """
    sides = (x.reshape(-1, x.shape[-1]) for x in (actual, reference))
    ours, theirs = (x[(x[:, 2:4] > x[:, :2]).all(1)] for x in sides)
    if max(len(ours), len(theirs)) > _MOST_BOXES:
        raise OpdiffError(Message("quality.too_many_boxes", most=_MOST_BOXES))
    is_free, areas = np.ones(len(ours), bool), (ours[:, 2:4] - ours[:, :2]).prod(1)
    for box in theirs if len(ours) else ():
        extents = np.minimum(ours[:, 2:4], box[2:4]) - np.maximum(ours[:, :2], box[:2])
        shared = extents.clip(0).prod(1)
        overlap = shared / (areas + (box[2:4] - box[:2]).prod() - shared)
        overlap *= is_free & (ours[:, 5:6] == box[5:6]).all(1)
        if overlap.max() >= thresholds.SAME_BOX:
            is_free[overlap.argmax()] = False
    extra = int(is_free.sum())
    return len(theirs), len(theirs) - (len(ours) - extra), 0, extra, None


def _embedding(actual: Array, reference: Array) -> _Counts:
    ours, theirs = _rows(actual), _rows(reference)
    lengths = np.linalg.norm(ours, axis=1) * np.linalg.norm(theirs, axis=1)
    cosines = np.where((ours == theirs).all(1), 1, (ours * theirs).sum(1) / lengths)
    return len(ours), 0, 0, 0, float(np.nan_to_num(cosines).min())


_MEASURES: Mapping[OutputKind, Callable[[Array, Array], _Counts]] = {
    "scores": _scores,
    "class_map": _class_map,
    "boxes": _boxes,
    "embedding": _embedding,
}
