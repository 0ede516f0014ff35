"""Ways to run one node wrongly."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from opdiff.core.dtypes import Array
from opdiff.core.optypes import Trait, traits
from opdiff.replay import narrow
from opdiff.replay.runners.network import Node
from opdiff.replay.runners.nodes import Edit, Run, Values


def as_node(other: Node) -> Edit:
    return lambda _, feeds, run: run(other, feeds)


def with_attribute(name: str, value: Any) -> Edit:
    return lambda node, feeds, run: run(node._replace(attrs={**node.attrs, name: value}), feeds)


def on_inputs(change: Callable[[Array], Array], names: Collection[str] | None = None) -> Edit:
    def edit(node: Node, feeds: Values, run: Run) -> Values:
        chosen = (name for name in feeds if names is None or name in names)
        return run(node, {**feeds, **{name: change(feeds[name]) for name in chosen}})

    return edit


def with_value(name: str, value: Any) -> Edit:
    return on_inputs(lambda x: np.array(value, x.dtype, ndmin=x.ndim), [name])


def as_function(function: Callable[..., Array], dtype: np.dtype[Any]) -> Edit:
    def edit(node: Node, feeds: Values, _: Run) -> Values:
        return {node.outputs[0]: np.asarray(function(*(feeds[x] for x in node.reads)), dtype)}

    return edit


def passing_on(name: str) -> Edit:
    return lambda node, feeds, run: {**run(node, feeds), node.outputs[0]: feeds[name]}


def reordered(order: Array, names: Collection[str], result: str) -> Edit:
    """These inputs are read in another order of the last axis, and the result is written in it."""
    reading = on_inputs(lambda x: x.take(order, -1), names)

    def edit(node: Node, feeds: Values, run: Run) -> Values:
        made = reading(node, feeds, run).items()
        return {k: v.take(np.argsort(order), -1) if k == result else v for k, v in made}

    return edit


def padded(mode: Any) -> Edit:
    """A window's input is padded first, so that the padding counts as values."""

    def edit(node: Node, feeds: Values, run: Run) -> Values:
        name, pads = node.inputs[0], np.reshape(node.attrs["pads"], (2, -1)).T
        wider = np.pad(feeds[name], [(0, 0), (0, 0), *pads], mode)
        bare = node._replace(attrs={**node.attrs, "pads": [0] * pads.size})
        return run(bare, {**feeds, name: wider})

    return edit


def overflowing_mean(chip: str) -> Edit:
    def edit(node: Node, feeds: Values, run: Run) -> Values:
        ((name, mean),) = run(node, feeds).items()
        count = feeds[node.inputs[0]].size // mean.size
        return {name: np.asarray(narrow.narrowed(mean * count, chip) / count)}

    return edit


def overflowing_norm(chip: str) -> Edit:
    """A norm's result, less its bias, is in proportion to one over the deviation."""

    def edit(node: Node, feeds: Values, run: Run) -> Values:
        x, name, kind = feeds[node.inputs[0]], node.outputs[0], traits(node.type)
        first = 2 if kind & Trait.BY_PLANE else node.attrs.get("axis", -1)
        axes = tuple(range(first % x.ndim, x.ndim))
        squares = np.square(x if kind & Trait.UNCENTRED else x - x.mean(axes, keepdims=True))
        exact, held = (
            y.mean(axes, keepdims=True) for y in (squares, narrow.narrowed(squares, chip))
        )
        made, bias = run(node, feeds), run(node, {**feeds, node.inputs[0]: np.zeros_like(x)})[name]
        gain = np.where(exact == held, 1, np.sqrt(exact / held))
        return {**made, name: (made[name] - bias) * gain + bias}

    return edit


def factors(node: Node, feeds: Values) -> list[Array]:
    """A matrix product's two, in the usual orientation."""
    flags = (("transA", "transpose_a", "adj_x"), ("transB", "transpose_b", "adj_y"))
    return [
        feeds[name].swapaxes(-1, -2) if any(map(node.attrs.get, names)) else feeds[name]
        for name, names in zip(node.inputs, flags, strict=False)
    ]


def narrow_product(block: int, step: float) -> Edit:
    def edit(node: Node, feeds: Values, run: Run) -> Values:
        ((name, exact),), (left, right) = run(node, feeds).items(), factors(node, feeds)
        error = narrow.narrow_product(left, right, block, step) - left @ right
        return {name: np.asarray(exact + error, exact.dtype)}  # Gemm's bias is in `exact`

    return edit


def narrow_sum(block: int, step: float, is_mean: bool = False) -> Edit:
    def edit(node: Node, feeds: Values, run: Run) -> Values:
        ((name, exact),), terms = run(node, feeds).items(), feeds[node.inputs[0]]
        axes = feeds[node.reads[1]] if node.reads[1:] else node.attrs.get("axes")
        if axes is None:  # the result then keeps the axes, with one element each
            kept = exact.shape if exact.ndim == terms.ndim else (1,) * terms.ndim
            axes = np.flatnonzero(np.not_equal(kept, terms.shape))
        total = narrow.narrow_sum(terms, np.ravel(axes) % terms.ndim, block, step)
        count = terms.size // exact.size if is_mean else 1
        return {name: np.asarray(total / count, exact.dtype).reshape(exact.shape)}

    return edit
