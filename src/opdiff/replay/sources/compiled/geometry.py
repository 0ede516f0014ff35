"""A fused convolution or pool has lost its strides, padding and dilations. Shapes allow few."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache

from opdiff.replay.checks import (
    require,
)
from opdiff.replay.runners.compiled import products
from opdiff.replay.runners.compiled.call import Call, Guess
from opdiff.replay.runners.compiled.windows import MEAN_POOLS, POOLS, Sweep, spatial

_DILATIONS = (1, 2, 4, 3, 6, 8, 12, 16, 18, 24, 32, 36)
_WIDEST_STRIDE = 32  # a vision transformer's patches
_POOL_SIZES = (2, 3, 1, 5)
_Ends = tuple[int, int, int]  # along one axis: places, windows, and the size of each


def _sweeps(large: int, small: int, size: int, is_pool: bool) -> Iterator[Sweep]:
    """The ways in which `small` windows cover `large` places, the usual ones first."""
    for dilation in _DILATIONS if size > 1 else (1,):
        reach = (size - 1) * dilation + 1
        for stride in range(1, 1 + (_WIDEST_STRIDE if dilation == 1 < small else 1)):
            needed = max((small - 1) * stride + reach - large, 0)
            evenly = (reach // 2, 0, *range(1, reach * (dilation == 1 and not is_pool)))
            pads = [(each, each) for each in evenly]
            if small == -(-large // stride):  # SAME, or causal
                pads.insert(0, (needed // 2, needed - needed // 2))
                pads.append((needed, 0))
            starts = set()
            for before, after in pads:
                spare = large + before + after - reach - (small - 1) * stride
                # A pool that rounds its size up has a last window that hangs over the end.
                overhang = min(stride, size - after) - 1 if is_pool else 0
                if -overhang <= spare < stride and before not in starts:
                    starts.add(before)
                    yield Sweep(size, stride, dilation, before, after)


@lru_cache(maxsize=256)
def _sweep_pairs(height: _Ends, width: _Ends, is_pool: bool) -> list[tuple[Sweep, Sweep]]:
    rows, columns = ([*enumerate(_sweeps(*each, is_pool))] for each in (height, width))
    pairs = itertools.product(rows, columns)
    ranked = sorted(pairs, key=lambda p: (p[0][1] != p[1][1], p[0][0] + p[1][0]))
    return [(y, x) for (_, y), (_, x) in ranked]


def _windows(
    call: Call, large: Sequence[int], small: Sequence[int], kernel: Sequence[int]
) -> Iterator[Guess]:
    require(len(kernel) == 2)
    height, width = zip(spatial(call, large), spatial(call, small), kernel, strict=True)
    for y, x in _sweep_pairs(height, width, call.op.type in POOLS):
        pads = [y.before, y.after, x.before, x.after]
        yield {"strides": [y.stride, x.stride], "dilations": [y.dilation, x.dilation], "pads": pads}


def _in_any_order(make: Callable[[Call], Iterable[Guess]]) -> Callable[[Call], Iterator[Guess]]:
    def guesses(call: Call) -> Iterator[Guess]:
        orders = [{}] if call.image_letters() else [{"data_format": x} for x in ("NCHW", "NHWC")]
        for order in orders:
            yield from ({**order, **x} for x in make(call._replace(turned=order)))

    return guesses


def _convolution(call: Call) -> Iterable[Guess]:
    if "strides" in call.op.attrs and min(call.get("pads") or [-1]) >= 0:
        return [{}]
    data = call.inputs[products.slots(call).data].shape
    if call.op.type in products.FILTER_GRADIENTS:
        require(len(call.shape) == 4)
        kernel = [call.shape[products.gradient_letters(call).index(letter)] for letter in "HW"]
        return _windows(call, data, call.inputs[len(call.inputs) - 1].shape, kernel)
    large, small = (call.shape, data) if call.op.type in products.TRANSPOSED else (data, call.shape)
    return _windows(call, large, small, products.filter_shape(call)[2:])


def _pool(call: Call) -> Iterator[Guess]:
    ways: list[Guess] = [{}]
    if call.op.type == "Pooling":
        ways = [{"mode": 0}, {"mode": 1}]
    elif call.op.type in MEAN_POOLS:
        ways = [{"exclusive": True}, {"exclusive": False}]
    if call.get("ksize") or call.get("window") or call.get("global_pooling"):
        yield from ways if call.op.type == "Pooling" and "mode" not in call.op.attrs else [{}]
        return
    if spatial(call, call.shape) == [1, 1]:
        yield from ({"global_pooling": True, **way} for way in ways)
    for size in _POOL_SIZES:
        windows = _windows(call, call.inputs[0].shape, call.shape, (size, size))
        for window in itertools.islice((x for x in windows if x["dilations"] == [1, 1]), 3):
            yield from ({"ksize": [size, size], **window, **way} for way in ways)


GUESSES: dict[str, Callable[[Call], Iterable[Guess]]] = {
    **dict.fromkeys(
        (*products.CONVOLUTIONS, *products.TRANSPOSED, *products.FILTER_GRADIENTS),
        _in_any_order(_convolution),
    ),
    **dict.fromkeys(POOLS, _in_any_order(_pool)),
}
