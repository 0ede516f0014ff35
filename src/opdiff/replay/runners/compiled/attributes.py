"""What kind of value each attribute that a kernel reads must have."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from opdiff.core.messages import Message
from opdiff.replay.protocol import Declined

_INT64 = 1 << 63


def _is_integer(value: Any) -> bool:
    return isinstance(value, int) and -_INT64 <= value < _INT64


def is_number(value: Any) -> bool:
    return isinstance(value, float) or _is_integer(value)


def _list_of(is_item: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list | tuple) and all(map(is_item, value))


_are_integers = _list_of(_is_integer)


def _holds_integers(value: Any) -> bool:
    """One integer, a list of them, or rows of one length."""
    if _is_integer(value) or _are_integers(value):
        return True
    return _list_of(_are_integers)(value) and len(set(map(len, value))) == 1


_NAMES: dict[Callable[[Any], bool], str] = {
    is_number: """alpha base beta bias constant_values divisor_override epsilon negative_slope
        offset_x power scale shift value""",
    _is_integer: """begin_mask begin_norm_axis decimals depth_radius dim ellipsis_mask end_mask
        new_axis_mask shrink_axis_mask""",
    _are_integers: "dilations ksize order pad pads stride strides window",
    _holds_integers: """axes axis begin concat_dim dimension end offsets paddings perm size_splits
        split_dim""",
    _list_of(is_number): "coeff",
    lambda value: value in (False, True): "adj_x1 adj_x2 transpose_x1 transpose_x2",
    lambda value: isinstance(value, int | str): "mode",
}
_KINDS = {name: is_kind for is_kind, names in _NAMES.items() for name in names.split()}


def checked(name: str, value: Any) -> Any:
    """A graph's value of an attribute. Raises Declined if it is of another kind."""
    if (is_kind := _KINDS.get(name)) and not is_kind(value):
        raise misfit(name)
    return float(value) if is_kind is is_number else value


def misfit(name: str) -> Declined:
    return Declined(Message("declined.attribute", name=name))
