"""`opdiff.load`."""

import re
from collections.abc import Iterator, Mapping

from opdiff.compat.runs import read_run
from opdiff.core.dtypes import Array
from opdiff.core.errors import DamagedFile, LayoutError, OpdiffError, nearest
from opdiff.core.files import PathLike
from opdiff.core.layouts import show
from opdiff.core.messages import Message, sentences
from opdiff.core.run import Run
from opdiff.core.tensor import Tensor, Unreadable
from opdiff.pairing.shapes import logical_view
from opdiff.tools.inspect import slots_of

_KEY = re.compile(r"(?:(.*):)?(input|output):([0-9]+)", re.DOTALL)


class Tensors(Mapping[str, Array]):
    """Arrays by "operator:input:0" or "operator:output:0". Each is read when it is looked up."""

    def __init__(self, run: Run, stored: bool) -> None:
        self._run, self._stored = run, stored
        self._tensors: dict[str, Tensor | Unreadable] = {}
        for op in run.ops:
            if op.damage:  # listed, so that a loop over everything cannot miss it
                self._tensors[f"{op.name}:output:0"] = Unreadable(op.damage)
            self._tensors |= {f"{op.name}:{role}:{slot}": t for role, slot, t in slots_of(op)}

    def __getitem__(self, key: str) -> Array:
        if (full := self._full_key(key)) not in self._tensors:
            raise KeyError(
                sentences(
                    Message("inspect.no_tensor", path=self._run.path, key=key),
                    nearest(full, self._tensors),
                )
            )
        tensor = self._tensors[full]
        if isinstance(tensor, Unreadable):
            raise (DamagedFile if tensor.damaged else OpdiffError)(tensor.reason)
        if self._stored:
            return tensor.stored()
        if view := logical_view(tensor):
            return view.read()
        raise LayoutError(
            Message(
                "inspect.no_logical_shape",
                full=full,
                layout=tensor.layout,
                shape=show(tensor.shape),
            )
        )

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and self._full_key(key) in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __repr__(self) -> str:
        return f"<{len(self)} tensors of {self._run.path}>"

    def _full_key(self, key: str) -> str:
        found = _KEY.fullmatch(key)
        name, role, slot = found.groups() if found else (key, "output", "0")
        op = self._run.find(name) if name else self._run.ops[0] if len(self._run.ops) == 1 else None
        return f"{op.name if op else name}:{role}:{slot}"


def load(path: PathLike, *, stored: bool = False) -> Tensors:
    """The tensors of a dump, a .npy file or a run's folder, in logical layout without padding.

    "conv1" is short for "conv1:output:0", and for one file "input:1" needs no operator's name.
    With `stored`, arrays keep the device's layout and padding.
    """
    return Tensors(read_run(path), stored)
