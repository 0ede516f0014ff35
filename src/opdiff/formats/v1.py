"""v1 dumps, as Hi3403 boards write them: one DumpData, with the values inside it."""

from opdiff.core import limits
from opdiff.core.errors import DamagedFile
from opdiff.core.messages import Message
from opdiff.core.tensor import Tensor, Unreadable
from opdiff.formats import dump_data
from opdiff.formats.dump import Dump, OpenFile


def read(source: OpenFile) -> Dump:
    if source.size > limits.MESSAGE_BYTES:
        raise DamagedFile(Message("formats.v1_too_large", limit=limits.MESSAGE_BYTES))
    content = source.read(0, source.size)
    message = dump_data.parse(content)
    if message.version == "2.0" or not (message.input or message.output):
        raise DamagedFile(Message("formats.v1_empty"))
    fields = (message.input, message.output, message.buffer, message.space)
    parts: list[dict[int, Tensor | Unreadable]] = []
    for role, entries in zip(dump_data.ROLES, fields, strict=True):
        part, end = {}, 0
        for slot, entry in enumerate(entries):
            data = entry.data
            offset = _find(content, data, end)
            part[slot] = dump_data.tensor(source, (role, slot), entry, offset, len(data))
            end = offset + len(data)
        parts.append(part)
    return Dump("v1", parts[0], parts[1], parts[2], parts[3], message.op_name)


def _find(content: bytes, data: bytes, start: int) -> int:
    """Protobuf does not say where a field lay, but any range with the same bytes will do."""
    guess = content.find(data[:64], start)  # a short needle is far quicker
    return guess if content.startswith(data, guess) else content.find(data, start)
