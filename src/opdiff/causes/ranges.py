"""Without replay: the wrong elements are those whose inputs, or inner values, float16 lost."""

from __future__ import annotations

import numpy as np

from opdiff.causes.probe import LARGEST_WHOLE
from opdiff.causes.search import Explanation
from opdiff.core import thresholds
from opdiff.core.dtypes import FLOAT16, Array
from opdiff.core.graph import Op, Port
from opdiff.core.messages import Message
from opdiff.core.optypes import Trait, traits
from opdiff.core.run import Run
from opdiff.core.tensor import Tensor
from opdiff.diagnosis.flow import Flow, Reading
from opdiff.diagnosis.tolerance.levels import Levels
from opdiff.diagnosis.tolerance.one_tensor import judge
from opdiff.metrics.measure import measure_arrays


def out_of_range(flow: Flow, port: Port, reference: Run) -> Explanation | None:
    op, result = flow.graph.ops[port.op], flow.reading(port)
    if not result or not result.divergence or result.row.precision != "float16":
        return None
    if result.stats.count > LARGEST_WHOLE:
        return None
    inputs, span = flow.upstream(op)
    sources = [x for x in inputs if x.stats.count == result.stats.count and not x.divergence]
    found = _overflow_in_fusion(op, result, reference)
    for source in () if span else sources:
        found = found or _overflow_in_norm(op, result, source) or _underflow(result, source)
    return found


def _overflow_in_fusion(op: Op, result: Reading, reference: Run) -> Explanation | None:
    for name in op.original_names[:-1]:
        record = reference.find(name)
        inner = record.outputs.get(0) if record else None
        if not isinstance(inner, Tensor) or inner.size != result.stats.count or not inner.shape:
            continue
        if found := _overflow(result, name, inner.read()):
            return found
    return None


def _overflow_in_norm(op: Op, result: Reading, source: Reading) -> Explanation | None:
    assert source.row.reference
    if not traits(op.type) & Trait.NORMALISES or not source.row.reference.shape:
        return None
    values = source.row.reference.read()
    return _overflow(result, "(x-mean)^2", (values - values.mean(-1, keepdims=True)) ** 2)


def _overflow(result: Reading, name: str, inner: Array) -> Explanation | None:
    magnitudes = np.abs(inner).reshape(-1, inner.shape[-1]).max(1)
    beyond = magnitudes > FLOAT16.largest
    if not np.isfinite(magnitudes).all() or (left := _error_beside(result, beyond)) is None:
        return None
    evidence = Message(
        "evidence.inner_overflow", name=name, largest=magnitudes.max(), wrong=beyond.sum(),
        rows=len(beyond), error=left,
    )  # fmt: skip
    return Explanation("hidden_overflow", evidence, left)


def _underflow(result: Reading, source: Reading) -> Explanation | None:
    """Log, Div and Rsqrt blow up what their input lost."""
    assert source.row.reference
    sizes = np.abs(source.row.reference.read()).reshape(-1)
    tiny = (sizes > 0) & (sizes < FLOAT16.least_normal)
    if tiny.all() or (left := _error_beside(result, tiny)) is None:
        return None
    evidence = Message("evidence.tiny_inputs", count=tiny.sum(), error=left)
    return Explanation("underflow", evidence, left)


def _error_beside(result: Reading, excluded: Array) -> float | None:
    """The error of the other rows, if they agree far better. `excluded` has a flag for each row."""
    if not excluded.any():
        return None
    left = measure_arrays(*(side.reshape(len(excluded), -1)[~excluded] for side in result.sides()))
    before, after, far = result.levels, Levels.of(left), thresholds.BETTER**2
    has_fallen = after.error < far * before.error or after.peak < far * before.peak
    return after.error if has_fallen and not judge(left, result.tolerance) else None
