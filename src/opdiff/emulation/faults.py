"""The faults that can be planted, as one table: where each fits, and how strong it can be."""

import math
from collections.abc import Callable
from typing import NamedTuple

from opdiff.core import layouts
from opdiff.core.dtypes import FLOAT16, Array
from opdiff.core.optypes import Trait, traits_of_any
from opdiff.emulation import corruptions as does
from opdiff.emulation import miscomputing, rescaling
from opdiff.emulation.compiler import Instruction
from opdiff.emulation.kernel import Kernel
from opdiff.emulation.storage import Overflow
from opdiff.emulation.trace import Trace
from opdiff.frameworks.onnx_nodes import attributes


class FaultVariant(NamedTuple):
    """One way in which a kind of fault arises."""

    corrupt: Callable[[does.FaultSite], Array]
    fits: Callable[[Instruction, Trace], bool]
    strengths: tuple[float, float] = (1, 1)  # the range of a random draw
    rescale: Callable[[Trace, Kernel, float], rescaling.RescaledModel] | None = None
    overflow: Overflow | None = None  # what the chip must do
    at_input: bool = False


def _holds_data(name: str, trace: Trace) -> bool:
    """Strengths are relative to a tensor's size, which an attention mask would dwarf."""
    value = trace[name]
    is_fixed = trace.is_constant(name) or name in trace.dynamic
    return not is_fixed and bool(value.shape) and 0 < value.peak < FLOAT16.largest


def _computes(step: Instruction, trace: Trace) -> bool:
    return step.kernel is not None and _holds_data(step.value, trace)


def _has_channels(step: Instruction, trace: Trace) -> bool:
    return _computes(step, trace) and len(layouts.squeezed(trace[step.value].shape)) > 1


def _reads_data(step: Instruction, trace: Trace) -> bool:
    inputs = step.kernel.inputs if step.kernel else ()
    return bool(inputs) and _holds_data(inputs[0], trace)


def _is_input(step: Instruction, trace: Trace) -> bool:
    return step.op.type == "Data" and _holds_data(step.value, trace)


def _is_picture(step: Instruction, trace: Trace) -> bool:
    if not _is_input(step, trace):
        return False
    shape = trace[step.value].shape
    return len(shape) == 4 and 3 in (shape[1], shape[3])


def _moves_rows(step: Instruction, trace: Trace) -> bool:
    if step.op.type not in ("Data", "TransData", "TransposeD"):
        return False
    is_plain = step.op.outputs[0].layout not in layouts.TILED
    rows = layouts.squeezed(trace[step.value].shape[-2:])
    return is_plain and len(rows) == 2 and _holds_data(step.value, trace)


def _moves_channels(step: Instruction, trace: Trace) -> bool:
    return _moves_rows(step, trace) and len(layouts.squeezed(trace[step.value].shape[1:])) > 2


def _untiles(step: Instruction, trace: Trace) -> bool:
    return step.op.type == "TransData" and _moves_rows(step, trace)


def _resizes(step: Instruction, trace: Trace) -> bool:
    return _body(step, trace) == ["Resize"] and trace.model.opset > 10


def _normalises(step: Instruction, trace: Trace) -> bool:
    return step.op.type == "LayerNorm" and _computes(step, trace)


def _is_narrow(step: Instruction, trace: Trace) -> bool:
    """bfloat16 has the range of float32."""
    return _computes(step, trace) and step.op.outputs[0].dtype is FLOAT16


def _can_overflow(step: Instruction, trace: Trace) -> bool:
    # The factor must itself fit in float16.
    return _is_narrow(step, trace) and trace[step.value].peak > 2


def _can_vanish(step: Instruction, trace: Trace) -> bool:
    return _is_narrow(step, trace) and trace[step.value].rms < 2


def _squares(step: Instruction, trace: Trace) -> bool:
    return _normalises(step, trace) and _is_narrow(step, trace)


def _body(step: Instruction, trace: Trace) -> list[str]:
    return (
        [node.op_type for node in step.kernel.body]
        if step.kernel and _computes(step, trace)
        else []
    )


def _has_sibling(step: Instruction, trace: Trace) -> bool:
    return any(kind in miscomputing.SIBLINGS for kind in _body(step, trace)[-1:])


def _pads(step: Instruction, trace: Trace) -> bool:
    is_convolution = _body(step, trace)[:1] == ["Conv"]
    return bool(
        is_convolution and step.kernel and any(attributes(step.kernel.body[0]).get("pads", ()))
    )


def _has_bias(step: Instruction, trace: Trace) -> bool:
    return _normalises(step, trace) and len(step.op.inputs) == 3


def _has_ordered_inputs(step: Instruction, trace: Trace) -> bool:
    if not step.kernel or not (
        _has_bias(step, trace) or _body(step, trace) in (["Sub"], ["Concat"])
    ):
        return False
    return len({trace[name].shape for name in step.kernel.inputs[-2:]}) == 1 < len(step.op.inputs)


def _sums_long(step: Instruction, trace: Trace) -> bool:
    """Over fewer terms, a narrow total errs no more than rounding does."""
    if not step.kernel or _body(step, trace) not in (["MatMul"], ["MatMul", "Add"]):
        return False
    left, right = (trace[name].shape for name in step.kernel.inputs[:2])
    is_plain = tuple(step.kernel.body[0].input) == step.kernel.inputs[:2] and len(right) > 1
    return is_plain and left[-1] >= 512


def _is_exact(step: Instruction, trace: Trace) -> bool:
    """A kernel with many roundings inside may lean by one or two, and still be sound."""
    kinds = traits_of_any(_body(step, trace))
    return _has_channels(step, trace) and not kinds & (
        Trait.APPROXIMATED | Trait.MATRIX | Trait.MOVES
    )


def _selects_beside_inf(step: Instruction, trace: Trace) -> bool:
    is_select = step.kernel and _body(step, trace) == ["Where"]
    return bool(
        is_select and step.kernel and any(trace[x].peak == math.inf for x in step.kernel.inputs)
    )


def _ranks(step: Instruction, trace: Trace) -> bool:
    return bool(step.kernel and step.kernel.body[-1].op_type in ("ArgMax", "ArgMin"))


_CHIPS: tuple[Overflow, ...] = ("saturate", "inf")
_SHARES = (1e-4, 0.3)

# Kinds are named for their causes. docs/guides/emulation.md says what each strength measures.
KINDS: dict[str, dict[str, FaultVariant]] = {
    "channel_order": {"bgr": FaultVariant(does.swapped_channels, _is_picture)},
    "normalisation": {
        "missing": FaultVariant(does.unnormalised, _is_input),
        "raw": FaultVariant(does.raw_pixels, _is_picture),
        "doubled": FaultVariant(does.normalised_twice, _is_input),
    },
    "layout": {
        "channels_last": FaultVariant(does.channels_last, _moves_channels),
        "transposed": FaultVariant(does.transposed, _moves_rows),
        "tiled": FaultVariant(does.left_tiled, _untiles),
    },
    "row_stride": {"padded": FaultVariant(does.padded_rows, _moves_rows, (1, 32))},
    "scale": {"gain": FaultVariant(does.scaled, _computes, (0.01, 3))},
    "offset": {"shift": FaultVariant(does.shifted, _computes, (0.01, 2))},
    "overflow": {
        chip: FaultVariant(does.unchanged, _can_overflow, (1.1, 16), rescaling.overflowing, chip)
        for chip in _CHIPS
    },
    "hidden_overflow": {
        chip: FaultVariant(
            does.narrow_layer_norm, _squares, (1.2, 100), rescaling.overflowing_squares, chip
        )
        for chip in _CHIPS
    },
    "underflow": {
        "flush": FaultVariant(does.flushed, _is_narrow, (0.05, 2), rescaling.subnormal),
        "gradual": FaultVariant(does.unchanged, _can_vanish, (0.05, 2), rescaling.vanishing),
    },
    "nan": {
        "scattered": FaultVariant(does.scattered_nan, _computes, (1e-6, 1e-2)),
        "block": FaultVariant(does.block_of_nan, _computes, (1e-6, 1e-2)),
    },
    "clipping": {"symmetric": FaultVariant(does.clipped, _computes, (0.1, 0.95))},
    "quantisation_step": {"uniform": FaultVariant(does.coarsened, _computes, (0.02, 2))},
    "tail": {
        "zero": FaultVariant(does.zero_tail, _computes, _SHARES),
        "garbage": FaultVariant(does.stale_tail, _computes, _SHARES),
    },
    "channel": {
        "zero": FaultVariant(does.zero_channel, _has_channels),
        "gain": FaultVariant(does.scaled_channel, _has_channels, (0.1, 10)),
        "bias": FaultVariant(does.shifted_channel, _has_channels, (0.1, 10)),
    },
    "range": {
        "zero": FaultVariant(does.zero_range, _computes, _SHARES),
        "garbage": FaultVariant(does.stale_range, _computes, _SHARES),
    },
    "spikes": {"few": FaultVariant(does.spiked, _computes, (3, 1000))},
    "resize_mode": {"coordinates": FaultVariant(does.other_coordinates, _resizes)},
    "epsilon": {"larger": FaultVariant(does.other_epsilon, _normalises, (1e-4, 0.1))},
    "overwritten": {"garbage": FaultVariant(does.stale_range, _reads_data, _SHARES, at_input=True)},
    "variant": {
        "function": FaultVariant(miscomputing.other_function, _has_sibling),
        "padding": FaultVariant(miscomputing.padded_at_the_end, _pads),
        "no_bias": FaultVariant(miscomputing.without_bias, _has_bias),
    },
    "inputs_swapped": {
        "operands": FaultVariant(miscomputing.last_inputs_exchanged, _has_ordered_inputs)
    },
    "accumulator": {"narrow": FaultVariant(miscomputing.narrow_accumulator, _sums_long)},
    "biased_rounding": {"down": FaultVariant(miscomputing.rounded_down, _is_exact, (1.7, 1.9))},
    "leak": {"select": FaultVariant(miscomputing.selected_by_product, _selects_beside_inf)},
    "not_written": {"zero": FaultVariant(miscomputing.never_written, _has_channels)},
    "invalid_result": {"index": FaultVariant(miscomputing.next_index, _ranks)},
    "noise": {
        "relative": FaultVariant(does.relative_noise, _computes, (5e-4, 0.2)),
        "added": FaultVariant(does.added_noise, _computes, (5e-4, 0.2)),
    },
}
