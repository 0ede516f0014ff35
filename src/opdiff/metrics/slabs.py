"""The part of the kernel that finds a slab, and reads it from the files."""

from typing import Any

from numba import float64

from opdiff.metrics import slots as s
from opdiff.metrics.intrinsics import call_compare, call_read, pointer
from opdiff.metrics.tile_sums import kernel


@kernel
def move_to(walk: Any, slab: int) -> None:
    for axis in range(1 + (walk[0] - 1) * s.AXIS_FIELDS, 0, -s.AXIS_FIELDS):
        whole, box = walk[axis + s.WHOLE], walk[axis + s.BOX]
        cells = (whole + box - 1) // box
        walk[axis + s.START], slab = slab % cells * box, slab // cells
        walk[axis + s.EXTENT] = min(box, whole - walk[axis + s.START])


@kernel
def covered(walk: Any, stored: int) -> Any:
    """The first index and the extent of the slab, along one stored axis."""
    step, axis = walk[stored + s.STEP], 1 + walk[stored + s.AXIS] * s.AXIS_FIELDS
    if axis < 0:
        return 0, step
    return walk[axis + s.START] // step, (walk[axis + s.EXTENT] + step - 1) // step


@kernel
def count_copied(request: Any, held: int, start: int, size: int) -> None:
    """Bytes that were just read are set beside each copy's, which saves reading them again."""
    piece, totals = request[s.SCRATCH] + s.COPY_AT, pointer(request[s.TOTALS], float64)
    for done in range(0, size, s.COPY_BYTES):
        length = min(size - done, s.COPY_BYTES)
        for copy in range(s.COPIES, s.COPIES + 2 * request[s.COPY_COUNT], 2):
            file, at = request[copy], request[copy + 1] + start + done
            if call_read(request[s.READ], (file, piece, length, at)) != length:
                return
            if call_compare(request[s.COMPARE], (piece, held + done, length)):
                return
            totals[s.COPIED_BYTES] += length


@kernel
def read_slab(request: Any, side: int, walk: Any, stored_axes: int) -> bool:
    """Whether the side's buffer now holds the slab."""
    file, item = request[side + s.FILE], request[side + s.ITEM_BYTES]
    last = stored_axes + 1 + (walk[stored_axes] - 1) * s.STORED_FIELDS
    first, extent = covered(walk, last)
    size = extent * walk[last + s.FILE_STRIDE] * item
    run = 0
    while file >= 0:
        rest, source, target = run, first * walk[last + s.FILE_STRIDE], 0
        for stored in range(last - s.STORED_FIELDS, stored_axes, -s.STORED_FIELDS):
            start, count = covered(walk, stored)
            source += (start + rest % count) * walk[stored + s.FILE_STRIDE]
            target += rest % count * walk[stored + s.BUFFER_STRIDE]
            rest //= count
        if rest:
            break
        to, at = request[side + s.BUFFER] + target * item, request[side + s.OFFSET] + source * item
        if call_read(request[s.READ], (file, to, size, at)) != size:
            return False
        if side == s.ACTUAL:
            count_copied(request, to, source * item, size)
        run += 1
    return True
