"""Convolutions and pools with their padding stated outright, in place of rules that imply it."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from opdiff.remedies.equivalents.sketch import Sketch, require
from opdiff.replay.runners.compiled.windows import Sweep

_END = np.iinfo(np.int32).max
_IMPLIED: dict[str, Any] = dict.fromkeys(("auto_pad", "ceil_mode", "pads"))


def stated_pads(sketch: Sketch) -> str:
    """`pads` in place of `auto_pad` and `ceil_mode`."""
    require(sketch.attrs["auto_pad"] != "NOTSET" or sketch.attrs.get("ceil_mode"))
    return sketch.again(sketch.x, **_IMPLIED | {"pads": _pads(_slides(sketch))})


def separate_pad(sketch: Sketch) -> str:
    """A Pad node, and then a window that pads nothing."""
    slides = _slides(sketch)
    require(any(_pads(slides)))
    return _recounted(sketch, sketch.again(_padded(sketch, slides), **_IMPLIED))


def sliced_windows(sketch: Sketch) -> str:
    """A pool as the greatest or the mean of strided slices, one axis at a time."""
    slides, is_max = _slides(sketch), sketch.node.op_type == "MaxPool"
    y = _padded(sketch, slides)
    for axis, slide in enumerate(slides, 2):
        parts = []
        for start in range(0, slide.reach, slide.dilation):
            end = start + 1 - slide.reach or _END
            bounds = {"starts": [start], "ends": [end], "axes": [axis], "steps": [slide.stride]}
            parts.append(sketch.add("Slice", y, **bounds))
        y = parts[0]
        for part in parts[1:]:
            y = sketch.add("Max" if is_max else "Add", y, part)
        y = y if is_max else sketch.add("Mul", y, 1 / slide.size)
    return _recounted(sketch, y)


def cropped_transpose(sketch: Sketch) -> str:
    """A ConvTranspose that gives its whole result, and a Pad that cuts or extends it."""
    attrs, slides = sketch.attrs, _stated_slides(sketch)
    is_implied = attrs["auto_pad"] != "NOTSET" or "output_shape" in attrs
    if "output_shape" in attrs:
        sketch.pin(range(2, sketch.input.ndim))
    extras, cuts = attrs.get("output_padding", [0] * len(slides)), []
    lengths = zip(sketch.input.shape[2:], sketch.result.shape[2:], strict=True)
    for slide, extra, (length, wanted) in zip(slides, extras, lengths, strict=True):
        surplus = (length - 1) * slide.stride + slide.reach - wanted
        before = _share(surplus + extra, attrs["auto_pad"]) if is_implied else slide.before
        cuts.append(slide._replace(before=-before, after=before - surplus))
    require(is_implied or any(_pads(cuts)))
    kept = {k: attrs[k] for k in ("kernel_shape", "strides", "dilations", "group") if k in attrs}
    y = sketch.add("ConvTranspose", sketch.x, sketch.node.input[1], **kept)
    y = sketch.add("Pad", y, pads=_pads(cuts, leading=2))
    if bias := sketch.operand(2):
        y = sketch.add("Add", y, sketch.add("Reshape", bias, [-1] + [1] * len(slides)))
    return y


def _stated_slides(sketch: Sketch) -> list[Sweep]:
    attrs, rank = sketch.attrs, sketch.input.ndim - 2
    sizes = attrs.get("kernel_shape") or sketch.specimen.value(sketch.node.input[1]).shape[2:]
    pads, ones = attrs.get("pads", [0] * 2 * rank), [1] * rank
    steps = (attrs.get("strides", ones), attrs.get("dilations", ones))
    return [Sweep(*each) for each in zip(sizes, *steps, pads[:rank], pads[rank:], strict=True)]


def _slides(sketch: Sketch) -> list[Sweep]:
    """With the padding that gives the reference's number of windows."""
    slides, mode = _stated_slides(sketch), sketch.attrs["auto_pad"]
    if not (mode.startswith("SAME") or sketch.attrs.get("ceil_mode")):
        return slides
    sketch.pin(axis for axis, slide in enumerate(slides, 2) if slide.stride > 1)
    found = []
    for axis, slide in enumerate(slides, 2):
        covered = (sketch.result.shape[axis] - 1) * slide.stride + slide.reach
        lacking = covered - sketch.input.shape[axis]
        before = _share(lacking, mode) if mode.startswith("SAME") else slide.before
        found.append(slide._replace(before=before, after=max(lacking - before, 0)))
    return found


def _share(total: int, mode: str) -> int:
    """The part of some padding that goes before."""
    return max(total // 2 if mode == "SAME_UPPER" else total - total // 2, 0)


def _pads(slides: list[Sweep], leading: int = 0) -> list[int]:
    none = [0] * leading
    return [*none, *(x.before for x in slides), *none, *(x.after for x in slides)]


def _padded(sketch: Sketch, slides: list[Sweep]) -> str:
    if not any(pads := _pads(slides, leading=2)):
        return sketch.x
    if sketch.node.op_type != "MaxPool":
        return sketch.add("Pad", sketch.x, pads=pads)
    key = "constant_value" if sketch.opset >= 11 else "value"
    return sketch.add("Pad", sketch.x, pads=pads, **{key: -math.inf})


def _recounted(sketch: Sketch, y: str) -> str:
    """An average that counted all the padding, corrected to count what the reference does."""
    if sketch.node.op_type != "AveragePool":
        return y
    ones = np.ones((1, 1, *sketch.input.shape[2:]), sketch.input.dtype)
    counted = sketch.specimen.model.run(sketch.nodes, {**sketch.constants, sketch.x: ones}, [y])[y]
    require(counted.all() and counted.shape[2:] == sketch.result.shape[2:])
    if np.allclose(gains := sketch.run(ones) / counted, 1):
        return y
    sketch.pin(range(2, ones.ndim))
    return sketch.add("Mul", y, gains)
