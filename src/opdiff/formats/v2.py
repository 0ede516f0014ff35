"""v2 dumps: a header's length, the header, then every payload."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from sys import intern
from typing import Any, BinaryIO

from opdiff.core.compact import NO_SLOTS, with_slot
from opdiff.core.errors import DamagedFile
from opdiff.core.files import PathLike, publishing
from opdiff.core.messages import Message
from opdiff.core.run import Slots
from opdiff.core.tensor import Tensor
from opdiff.formats import dump_data, slices
from opdiff.formats.dump import LAYOUTS, Dump, Form, OpenFile

_COPY_BYTES = 1 << 22


def read(source: OpenFile) -> Dump:
    length = int.from_bytes(source.head[:8], "little")
    if not length:
        raise DamagedFile(Message("formats.zeros"))
    encoded = source.header(8, length)
    is_json = encoded[:1] == b"{"
    header = dump_data.parse(_from_json(encoded) if is_json else encoded)
    # Slices, since iterating over a repeated field itself is several times slower.
    inputs, outputs = header.input[:], header.output[:]
    buffers, workspaces, attrs = header.buffer, header.space, header.attr
    slicing = None
    for attr in attrs[:] if attrs else ():
        if attr.name == slices.ATTRIBUTE:
            slicing = _narrow_to_slice(inputs, outputs, slices.parse(attr.value), source.thread)
    entries = inputs + outputs
    if buffers or workspaces:
        entries += [*buffers, *workspaces]
    offset = 8 + length
    sizes = [entry.size for entry in entries]
    if sum(sizes) != source.size - offset or is_json:
        sizes = _true_sizes(inputs + outputs, sizes, source.size - offset)

    parts: list[Slots] = [NO_SLOTS] * len(dump_data.ROLES)
    at = 0
    for kind, listed in enumerate((inputs, outputs, buffers, workspaces)):
        for slot in range(len(listed)):
            label = dump_data.ROLES[kind], slot
            tensor = dump_data.tensor(source, label, entries[at], offset, sizes[at])
            parts[kind] = with_slot(parts[kind], slot, tensor)
            offset += sizes[at]
            at += 1
    return Dump("v2", parts[0], parts[1], parts[2], parts[3], intern(header.op_name), slicing)


def _narrow_to_slice(
    inputs: list[Any], outputs: list[Any], slicing: slices.Slicing, thread: int | None
) -> slices.Slicing:
    """In automatic mode each thread's header states the shapes of the whole operator."""
    if not slicing.automatic or thread is None:
        return slicing
    forms = map(dump_data.form, outputs)
    whole = [form.origin_shape if isinstance(form, Form) else None for form in forms]
    for entries, boxes in ((inputs, slicing.input_boxes), (outputs, slicing.output_boxes)):
        for entry, box in zip(entries, boxes[thread] if thread < len(boxes) else (), strict=False):
            dump_data.reshape(entry, tuple(end - start for start, end in box))
    return slicing._replace(whole_origin_shapes=whole)


def _true_sizes(tensors: list[Any], sizes: list[int], available: int) -> list[int]:
    """Two writers state sizes that are not those of their payloads."""
    areas = sizes[len(tensors) :]
    if not any(sizes):  # dump_data_conversion leaves them all 0
        forms = map(dump_data.form, tensors)
        return [form.nbytes if isinstance(form, Form) else 0 for form in forms] + areas
    # The device writes nothing for a tensor without an address, but keeps its size.
    addressed = [entry.size if entry.address else 0 for entry in tensors]
    return addressed + areas if any(addressed) and sum(addressed + areas) == available else sizes


def _from_json(encoded: bytes) -> bytes:
    from google.protobuf import json_format

    header = dump_data.message_class()()
    try:
        json_format.Parse(encoded, header, ignore_unknown_fields=True)
    except (json_format.ParseError, ValueError) as error:
        raise DamagedFile(Message("formats.bad_json_header", error=str(error)[:200])) from error
    return header.SerializeToString()


def write_dump(
    path: PathLike,
    op_name: str,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    timestamp: int = 0,
    *,
    buffers: Sequence[bytes] = (),
    workspaces: Sequence[bytes] = (),
    attrs: Mapping[str, str] | None = None,
) -> None:
    """Write one operator's tensors as a device does. `names.dump_name` spells its name."""
    header = dump_data.message_class()(version="2.0", dump_time=timestamp, op_name=op_name)
    for tensor in inputs:
        _describe(header.input.add(), tensor)
    for tensor in outputs:
        _describe(entry := header.output.add(), tensor)
        if tensor.origin:
            entry.original_op.name, entry.original_op.output_index = tensor.origin
            entry.original_op.format = LAYOUTS.index(tensor.origin_layout or "ND")
    for field, areas in ((header.buffer, buffers), (header.space, workspaces)):
        for area in areas:
            field.add(size=len(area))
    for name, value in (attrs or {}).items():
        header.attr.add(name=name, value=value)
    encoded = header.SerializeToString()
    with publishing(Path(path)) as draft, draft.open("wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        for tensor in (*inputs, *outputs):
            _copy_payload(tensor, file)
        file.writelines((*buffers, *workspaces))


def _describe(entry: Any, tensor: Tensor) -> None:
    entry.data_type, entry.format = tensor.dtype.dump_number, LAYOUTS.index(tensor.layout)
    entry.size, entry.address = tensor.nbytes, tensor.address
    entry.sub_format = tensor.groups if tensor.groups > 1 else 0
    entry.shape.SetInParent()
    entry.shape.dim.extend(tensor.shape)
    entry.original_shape.SetInParent()
    entry.original_shape.dim.extend(tensor.origin_shape or ())


def _copy_payload(tensor: Tensor, file: BinaryIO) -> None:
    if tensor.fortran or tensor.big_endian:
        file.write(tensor.dtype.encode(tensor.stored()).data)
        return
    buffer = memoryview(bytearray(min(tensor.nbytes, _COPY_BYTES)))
    with tensor.open() as stream:
        for start in range(0, tensor.nbytes, _COPY_BYTES):
            piece = buffer[: tensor.nbytes - start]
            tensor.read_into(stream, start, piece)
            file.write(piece)
