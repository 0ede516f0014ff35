"""NumPy's .npz files: a zip archive of .npy files. Nothing is unpickled."""

import struct
import zipfile
import zlib
from functools import partial

from opdiff.core import limits
from opdiff.core.errors import DamagedFile
from opdiff.core.messages import Message
from opdiff.core.tensor import Tensor, Unreadable
from opdiff.formats import npy
from opdiff.formats.dump import OpenFile, damaged

_LOCAL_HEADER = struct.Struct("<26xHH")  # the lengths of the name and of the extra field
_HEAD_BYTES = 1 << 14  # NumPy itself reads no longer header
_BROKEN = (zipfile.BadZipFile, zlib.error, struct.error, EOFError, RuntimeError, ValueError)


def read_tensors(path: str) -> dict[str, Tensor | Unreadable]:
    try:
        with open(path, "rb") as file, zipfile.ZipFile(file) as archive:
            tensors = {}
            for member in (x for x in archive.infolist() if x.filename.endswith(".npy")):
                tensor = _tensor(path, archive, member)
                if isinstance(tensor, Tensor) and member.compress_type == zipfile.ZIP_STORED:
                    file.seek(member.header_offset)
                    lengths = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
                    start = file.tell() + sum(lengths)
                    tensor = tensor._replace(offset=start + tensor.offset, fetch=None)
                tensors[member.filename[:-4]] = tensor
            return tensors
    except _BROKEN as error:
        raise DamagedFile(Message("loose.not_npz")) from error


def _tensor(path: str, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Tensor | Unreadable:
    with archive.open(member) as stream:
        head = stream.read(_HEAD_BYTES)
    if not head.startswith(b"\x93NUMPY") or head.find(b"}") < 0:
        raise DamagedFile(Message("loose.not_npz"))
    is_packed = member.compress_type != zipfile.ZIP_STORED
    if is_packed and member.file_size > limits.MESSAGE_BYTES:  # it is unpacked in memory
        return Unreadable(Message("loose.packed_too_large", path=path, name=member.filename[:-4]))
    tensor = npy.read(_ArchivedFile(path, -1, member.file_size, head)).outputs[0]
    fetch = partial(_unpacked, path, member.filename)
    return tensor._replace(fetch=fetch) if isinstance(tensor, Tensor) else tensor


class _ArchivedFile(OpenFile):
    def read(self, start: int, count: int) -> bytes:
        return self.head[start : start + count]


def _unpacked(path: str, member: str) -> bytes:
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.read(member)
    except (*_BROKEN, KeyError) as error:
        raise DamagedFile(damaged(path, Message("loose.not_npz"))) from error
