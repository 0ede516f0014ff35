"""A weight's counterpart follows from its module's: it is fused and cut as the results are."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from opdiff.core import thresholds
from opdiff.core.dtypes import FLOAT32, Array
from opdiff.core.layouts import Shape
from opdiff.core.tensor import Tensor
from opdiff.pairing.ports.mosaics import Mosaic, Patch, computed
from opdiff.pairing.ports.proposals import Strips, is_whole
from opdiff.pairing.ports.streams import Spot, rows_of

Held = Mapping[str, tuple[Spot, Tensor]]  # a module's weights, by their role


def weight_mosaic(
    role: str, ours: Tensor, results: Strips, given: Strips, theirs: Sequence[Held]
) -> Mosaic | None:
    """`results` and `given` are the module's. `theirs` has the weights behind each of `results`."""
    parts = [x for held in theirs if (x := _in_role(role, ours, held))]
    if not parts or len(parts) < len(theirs) or not ours.size:
        return None
    count = (*ours.shape, 1)[0]
    width = ours.size // count
    if len(parts) == 1 and parts[0][1].shape == ours.shape and (not results or is_whole(results)):
        rows = np.arange(count)
        return Mosaic(
            ours.shape, width, (Patch(*parts[0], width, rows, np.arange(width), rows, 0),)
        )
    is_cut = len(ours.shape) == 2 and len(given) == 1 and len(given[0].columns) == width
    columns, full = (
        (given[0].columns, given[0].stream.width) if is_cut else (np.arange(width), width)
    )
    patches, at = [], 0
    for (spot, source), (stream, rows) in zip(parts, results, strict=False):
        if source.shape[:1] != (stream.width,) or source.size != stream.width * full:
            return None
        patches.append(Patch(spot, source, full, rows, columns, at + np.arange(len(rows)), 0))
        at += len(rows)
    return Mosaic(ours.shape, width, tuple(patches)) if at == count else None


def are_unlike(ours: Tensor, mosaic: Mosaic) -> bool:
    """Whether a weight's first rows hold other values altogether."""
    patch, some = mosaic.patches[0], slice(thresholds.TELLING)
    own = rows_of(ours, mosaic.width, patch.at_rows[some]).astype(float)
    other = rows_of(patch.source, patch.width, patch.rows[some])[:, patch.columns]
    return bool(np.linalg.norm(own - other) > thresholds.GROSS * np.linalg.norm(other))


def scaled_weights(held: Held) -> Iterator[tuple[str, Tensor]]:
    """Each weight that is held as 8-bit codes: its role, and its values through its scale."""
    scales = [x for role, (_, x) in held.items() if "scale" in role and "input" not in role]
    for role, (_, codes) in held.items():
        if codes.dtype.bits == 8 and codes.dtype.kind != "bool" and len(codes.shape) == 2:
            fitting = (x for x in scales if x is not codes and _blocks(x.shape, codes.shape))
            if scale := next(fitting, None):
                values = partial(_dequantised, codes, scale)
                yield role, computed(codes._replace(dtype=FLOAT32), codes.shape, values)


def row_error(ours: Tensor, theirs: Tensor) -> tuple[int, float]:
    """The row of a weight that is furthest off, with its error over its largest value.

    Codes of 8 bits keep each row to a small share of that, whatever its other values are.
    """
    expected = theirs.read()
    errors = np.sqrt(np.square(ours.read() - expected).mean(1))
    peaks = np.abs(expected).max(1)
    shares = errors / np.maximum(peaks, np.median(peaks) or 1)
    return int(shares.argmax()), float(shares.max())


def _in_role(role: str, ours: Tensor, theirs: Held) -> tuple[Spot, Tensor] | None:
    """The weight of that name, or else the only one with as many axes."""
    alike = [x for x in theirs.values() if len(x[1].shape) == len(ours.shape)]
    is_renamed = len(alike) == 1 and "scale" not in role and "bias" not in role
    return theirs.get(role) or (alike[0] if is_renamed else None)


def _blocks(scale: Shape, codes: Shape) -> Shape | None:
    """A scale's shape in two axes, if it has one value for each block of the codes."""
    shape = (*scale, 1, 1)[:2]
    fits = len(scale) <= 2 and all(n and not m % n for n, m in zip(shape, codes, strict=True))
    return shape if fits else None


def _dequantised(codes: Tensor, scale: Tensor) -> Array:
    rows, columns = _blocks(scale.shape, codes.shape) or ()
    blocks = codes.read().astype(np.float32).reshape(rows, -1, columns, codes.shape[1] // columns)
    return np.asarray(blocks * scale.read().reshape(rows, 1, columns, 1))
