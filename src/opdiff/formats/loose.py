"""Single .npy files that an index of some kind points to."""

from pathlib import Path

from opdiff.core.errors import DamagedFile
from opdiff.core.messages import Message
from opdiff.core.tensor import Tensor, Unreadable
from opdiff.formats.containers import read_dump


def stray(folder: Path, file: str) -> Unreadable | None:
    """An index may come from a stranger, so it can name only files in its own folder."""
    if any(character in file for character in "/\\\0") or Path(file).name != file:
        return Unreadable(Message("formats.not_in_folder", folder=folder, file=file))
    return None


def read_npy(folder: Path, file: str) -> Tensor | Unreadable:
    if refusal := stray(folder, file):
        return refusal
    try:
        dump = read_dump(str(folder / file))
    except DamagedFile as error:
        return Unreadable(error.message)
    return (
        dump.outputs[0]
        if dump.container == "npy"
        else Unreadable(Message("formats.not_npy", file=file))
    )
