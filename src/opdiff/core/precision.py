"""How coarse the arithmetic behind a tensor is. Tolerances follow from it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # flags are parsed before NumPy is imported
    from opdiff.core.dtypes import DType

TF32 = "tf32"  # float32, in which products keep only float16's digits of their factors
# Finest first. "exact" is for integers that no float has touched.
PRECISIONS = ("exact", "float64", "float32", TF32, "float16", "bfloat16", "int8", "float8")
_RANK = {name: rank for rank, name in enumerate(PRECISIONS)}


def precision_of(dtype: DType) -> str:
    if dtype.name in _RANK and dtype.kind == "float":
        return dtype.name
    if dtype.kind == "complex":
        return f"float{dtype.bits // 2}"
    return "float8" if dtype.kind == "float" else "exact"


def coarsest(precisions: Iterable[str]) -> str:
    return max(precisions, key=_RANK.__getitem__, default="exact")
