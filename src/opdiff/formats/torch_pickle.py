"""Where a pickle of torch.save's says its tensors lie. Nothing in it is imported or called."""

import pickletools
from collections.abc import Iterator
from typing import Any, NamedTuple

from opdiff.core import limits


class Named(NamedTuple):
    """A class or function that the pickle names."""

    name: str


class Called(NamedTuple):
    """A call that the pickle asks for."""

    function: object
    arguments: object


class Strided(NamedTuple):
    kind: str  # the name of its storage's class, or of its dtype
    storage: str
    first: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_TUPLES = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_IGNORED = frozenset({"PROTO", "FRAME", "STOP", "BINPERSID"})


def tensors_in(pickle: bytes) -> dict[str, Strided]:
    """By their keys and places in dicts and lists, joined with dots. Raises ValueError."""
    try:
        return dict(_found(_outline(pickle), (), set()))
    except (IndexError, KeyError, TypeError, AttributeError) as error:
        raise ValueError from error


def _outline(pickle: bytes) -> object:
    """The pickle's plain data, with a note in place of each call."""
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[object, object] = {}

    def taken(start: int) -> list[Any]:
        items, stack[start:] = stack[start:], []
        return items

    for opcode, argument, _ in pickletools.genops(pickle):
        match opcode.name:
            case "MARK":
                marks.append(len(stack))
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                memo[len(memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case "GLOBAL":
                stack.append(Named(str(argument).rpartition(" ")[2]))
            case "STACK_GLOBAL":
                stack.append(Named(str(taken(-2)[1])))
            case "REDUCE" | "NEWOBJ":
                call = Called(*taken(-2))
                stack.append({} if call.function == Named("OrderedDict") else call)
            case "BUILD":
                stack.pop()
            case "EMPTY_DICT" | "EMPTY_LIST":
                stack.append({} if opcode.name == "EMPTY_DICT" else [])
            case "APPEND" | "APPENDS":
                items = taken(-1 if opcode.name == "APPEND" else marks.pop())
                stack[-1].extend(items)
            case "SETITEM" | "SETITEMS":
                items = taken(-2 if opcode.name == "SETITEM" else marks.pop())
                pairs = zip(items[::2], items[1::2], strict=True)
                stack[-1].update(pair for pair in pairs if isinstance(pair[0], str | int))
            case name if name == "TUPLE" or name in _TUPLES:
                stack.append(tuple(taken(-_TUPLES[name] if name in _TUPLES else marks.pop())))
            case name if name in _CONSTANTS or (argument is not None and name not in _IGNORED):
                stack.append(_CONSTANTS.get(name, argument))
            case name if name not in _IGNORED:
                raise ValueError(name)
    return stack[-1]


def _found(value: object, place: tuple[str, ...], seen: set[int]) -> Iterator[tuple[str, Strided]]:
    if len(place) > limits.NESTING:
        raise ValueError
    match value:
        case Called(Named("_rebuild_parameter" | "_rebuild_parameter_with_state"), (inner, *_)):
            value = inner
    match value:
        case Called(
            Named("_rebuild_tensor_v2" | "_rebuild_tensor_v3"),
            ((_, Named(kind), str(key), *_), int(first), tuple(shape), tuple(strides), *rest),
        ):
            numbers = (first, *shape, *strides)
            if len(shape) != len(strides) or not all(type(n) is int and n >= 0 for n in numbers):
                raise ValueError
            kind = next((x.name for x in rest if isinstance(x, Named)), kind)
            yield ".".join(place), Strided(kind, key, first, shape, strides)
        case dict() | list() | tuple() if not isinstance(value, Called) and id(value) not in seen:
            seen.add(id(value))  # a pickle can hold a list within itself
            for name, item in value.items() if isinstance(value, dict) else enumerate(value):
                yield from _found(item, (*place, str(name)), seen)
