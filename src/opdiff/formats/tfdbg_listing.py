"""tfdbg's `lt` listings, and files of the `pt` commands made from them."""

import re
from typing import NamedTuple

from opdiff.core.errors import OpdiffError
from opdiff.core.files import PathLike, read_text
from opdiff.core.graph import Port
from opdiff.core.messages import Message

_TENSOR = r"([A-Za-z0-9_.][A-Za-z0-9_./>-]*):([0-9]{1,4})"
_ROW = re.compile(
    rf"\[[0-9.]+\]\s*([0-9]{{1,12}}(?:\.[0-9]{{1,9}})?)([kMG]?)B?\s+(\w+)\s+{_TENSOR}"
)
_COMMAND = re.compile(rf"(?:pt|print_tensor)\s+{_TENSOR}\s(?:.*\s)?-w\s+(\S+)")
_TITLE = re.compile(r"([0-9]{1,9}) dumped tensor\(s\)")
_HEADER_LINES = 3
_UNITS = {"": 1, "k": 1 << 10, "M": 1 << 20, "G": 1 << 30}


class ListedTensor(NamedTuple):
    port: Port
    type: str
    number: int  # its line in a listing as tfdbg wrote it, which is what awk counts
    size: float  # of the debugger's own file: the values, and a header that names them twice

    def could_hold(self, nbytes: int) -> bool:
        header = self.size - nbytes - 2 * len(self.port.op)
        rounding = 0.005 * self.size if self.size >= _UNITS["k"] else 0
        return 120 - rounding <= header <= 240 + rounding


class Listing(NamedTuple):
    tensors: list[ListedTensor]
    commands: list[tuple[Port, str]]  # each tensor, and the name of the file it was sent to


def read_listing(path: PathLike) -> Listing:
    return parse_listing(read_text(path), str(path))


def parse_listing(text: str, path: str) -> Listing:
    listing = Listing([], [])
    stated = None
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if row := _ROW.fullmatch(line):
            place = len(listing.tensors) + 1 + (0 if stated is None else _HEADER_LINES)
            size = float(row[1]) * _UNITS[row[2]]
            listing.tensors.append(ListedTensor(Port(row[4], int(row[5])), row[3], place, size))
        elif command := _COMMAND.match(line):
            file = re.split(r"[/\\]", command[3].strip("\"'"))[-1]
            listing.commands.append((Port(command[1], int(command[2])), file))
        elif title := _TITLE.match(line):
            if stated is not None:
                raise OpdiffError(Message("tensorflow.second_listing", path=path, line=number))
            stated = int(title[1])
        elif line.startswith("["):
            raise OpdiffError(Message("tensorflow.bad_listing_line", path=path, line=number))
    if not (listing.tensors or listing.commands):
        raise OpdiffError(Message("tensorflow.not_a_listing", path=path))
    if stated not in (None, len(listing.tensors)):
        raise OpdiffError(
            Message(
                "tensorflow.listing_count", path=path, stated=stated, listed=len(listing.tensors)
            )
        )
    return listing
