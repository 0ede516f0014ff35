"""The faults that can be planted, as one table: where each fits, and how strong it can be."""

import math
from collections.abc import Callable
from typing import NamedTuple

from opdiff.core import layouts
from opdiff.core.dtypes import FLOAT16, Array
from opdiff.core.optypes import Trait, traits_of_any
from opdiff.emulation import corruptions as does
from opdiff.emulation import miscomputing, rescaling
from opdiff.emulation.compiler import Step
from opdiff.emulation.kernel import Kernel
from opdiff.emulation.storage import Overflow
from opdiff.emulation.trace import Trace
from opdiff.frameworks.onnx_model import attributes


class Variant(NamedTuple):
    """One way in which a kind of fault arises."""

    corrupt: Callable[[does.Site], Array]
    fits: Callable[[Step, Trace], bool]
    strengths: tuple[float, float] = (1, 1)  # the range of a random draw
    rescale: Callable[[Trace, Kernel, float], rescaling.Rescaled] | None = None
    overflow: Overflow | None = None  # what the chip must do
    at_input: bool = False


def _holds_data(name: str, trace: Trace) -> bool:
    """Strengths are relative to a tensor's size, which an attention mask would dwarf."""
    value = trace[name]
    is_fixed = trace.is_constant(name) or name in trace.dynamic
    return not is_fixed and bool(value.shape) and 0 < value.peak < FLOAT16.largest


def _computes(step: Step, trace: Trace) -> bool:
    return step.kernel is not None and _holds_data(step.value, trace)


def _has_channels(step: Step, trace: Trace) -> bool:
    return _computes(step, trace) and len(layouts.squeezed(trace[step.value].shape)) > 1


def _reads_data(step: Step, trace: Trace) -> bool:
    inputs = step.kernel.inputs if step.kernel else ()
    return bool(inputs) and _holds_data(inputs[0], trace)


def _is_input(step: Step, trace: Trace) -> bool:
    return step.op.type == "Data" and _holds_data(step.value, trace)


def _is_picture(step: Step, trace: Trace) -> bool:
    if not _is_input(step, trace):
        return False
    shape = trace[step.value].shape
    return len(shape) == 4 and 3 in (shape[1], shape[3])


def _moves_rows(step: Step, trace: Trace) -> bool:
    if step.op.type not in ("Data", "TransData", "TransposeD"):
        return False
    is_plain = step.op.outputs[0].layout not in layouts.TILED
    rows = layouts.squeezed(trace[step.value].shape[-2:])
    return is_plain and len(rows) == 2 and _holds_data(step.value, trace)


def _moves_channels(step: Step, trace: Trace) -> bool:
    return _moves_rows(step, trace) and len(layouts.squeezed(trace[step.value].shape[1:])) > 2


def _untiles(step: Step, trace: Trace) -> bool:
    return step.op.type == "TransData" and _moves_rows(step, trace)


def _resizes(step: Step, trace: Trace) -> bool:
    return _body(step, trace) == ["Resize"] and trace.model.opset > 10


def _normalises(step: Step, trace: Trace) -> bool:
    return step.op.type == "LayerNorm" and _computes(step, trace)


def _is_narrow(step: Step, trace: Trace) -> bool:
    """bfloat16 has the range of float32."""
    return _computes(step, trace) and step.op.outputs[0].dtype is FLOAT16


def _can_overflow(step: Step, trace: Trace) -> bool:
    # The factor must itself fit in float16.
    return _is_narrow(step, trace) and trace[step.value].peak > 2


def _can_vanish(step: Step, trace: Trace) -> bool:
    return _is_narrow(step, trace) and trace[step.value].rms < 2


def _squares(step: Step, trace: Trace) -> bool:
    return _normalises(step, trace) and _is_narrow(step, trace)


def _body(step: Step, trace: Trace) -> list[str]:
    return (
        [node.op_type for node in step.kernel.body]
        if step.kernel and _computes(step, trace)
        else []
    )


def _has_sibling(step: Step, trace: Trace) -> bool:
    return any(kind in miscomputing.SIBLINGS for kind in _body(step, trace)[-1:])


def _pads(step: Step, trace: Trace) -> bool:
    is_convolution = _body(step, trace)[:1] == ["Conv"]
    return bool(
        is_convolution and step.kernel and any(attributes(step.kernel.body[0]).get("pads", ()))
    )


def _has_bias(step: Step, trace: Trace) -> bool:
    return _normalises(step, trace) and len(step.op.inputs) == 3


def _has_ordered_inputs(step: Step, trace: Trace) -> bool:
    if not step.kernel or not (
        _has_bias(step, trace) or _body(step, trace) in (["Sub"], ["Concat"])
    ):
        return False
    return len({trace[name].shape for name in step.kernel.inputs[-2:]}) == 1 < len(step.op.inputs)


def _sums_long(step: Step, trace: Trace) -> bool:
    """Over fewer terms, a narrow total errs no more than rounding does."""
    if not step.kernel or _body(step, trace) not in (["MatMul"], ["MatMul", "Add"]):
        return False
    left, right = (trace[name].shape for name in step.kernel.inputs[:2])
    is_plain = tuple(step.kernel.body[0].input) == step.kernel.inputs[:2] and len(right) > 1
    return is_plain and left[-1] >= 512


def _is_exact(step: Step, trace: Trace) -> bool:
    """A kernel with many roundings inside may lean by one or two, and still be sound."""
    kinds = traits_of_any(_body(step, trace))
    return _has_channels(step, trace) and not kinds & (
        Trait.APPROXIMATED | Trait.MATRIX | Trait.MOVES
    )


def _selects_beside_inf(step: Step, trace: Trace) -> bool:
    is_select = step.kernel and _body(step, trace) == ["Where"]
    return bool(
        is_select and step.kernel and any(trace[x].peak == math.inf for x in step.kernel.inputs)
    )


def _ranks(step: Step, trace: Trace) -> bool:
    return bool(step.kernel and step.kernel.body[-1].op_type in ("ArgMax", "ArgMin"))


_CHIPS: tuple[Overflow, ...] = ("saturate", "inf")
_SHARES = (1e-4, 0.3)

# Kinds are named for their causes. docs/guides/emulation.md says what each strength measures.
KINDS: dict[str, dict[str, Variant]] = {
    "channel_order": {"bgr": Variant(does.swapped_channels, _is_picture)},
    "normalisation": {
        "missing": Variant(does.unnormalised, _is_input),
        "raw": Variant(does.raw_pixels, _is_picture),
        "doubled": Variant(does.normalised_twice, _is_input),
    },
    "layout": {
        "channels_last": Variant(does.channels_last, _moves_channels),
        "transposed": Variant(does.transposed, _moves_rows),
        "tiled": Variant(does.left_tiled, _untiles),
    },
    "row_stride": {"padded": Variant(does.padded_rows, _moves_rows, (1, 32))},
    "scale": {"gain": Variant(does.scaled, _computes, (0.01, 3))},
    "offset": {"shift": Variant(does.shifted, _computes, (0.01, 2))},
    "overflow": {
        chip: Variant(does.unchanged, _can_overflow, (1.1, 16), rescaling.overflowing, chip)
        for chip in _CHIPS
    },
    "hidden_overflow": {
        chip: Variant(
            does.narrow_layer_norm, _squares, (1.2, 100), rescaling.overflowing_squares, chip
        )
        for chip in _CHIPS
    },
    "underflow": {
        "flush": Variant(does.flushed, _is_narrow, (0.05, 2), rescaling.subnormal),
        "gradual": Variant(does.unchanged, _can_vanish, (0.05, 2), rescaling.vanishing),
    },
    "nan": {
        "scattered": Variant(does.scattered_nan, _computes, (1e-6, 1e-2)),
        "block": Variant(does.block_of_nan, _computes, (1e-6, 1e-2)),
    },
    "clipping": {"symmetric": Variant(does.clipped, _computes, (0.1, 0.95))},
    "quantisation_step": {"uniform": Variant(does.coarsened, _computes, (0.02, 2))},
    "tail": {
        "zero": Variant(does.zero_tail, _computes, _SHARES),
        "garbage": Variant(does.stale_tail, _computes, _SHARES),
    },
    "channel": {
        "zero": Variant(does.zero_channel, _has_channels),
        "gain": Variant(does.scaled_channel, _has_channels, (0.1, 10)),
        "bias": Variant(does.shifted_channel, _has_channels, (0.1, 10)),
    },
    "range": {
        "zero": Variant(does.zero_range, _computes, _SHARES),
        "garbage": Variant(does.stale_range, _computes, _SHARES),
    },
    "spikes": {"few": Variant(does.spiked, _computes, (3, 1000))},
    "resize_mode": {"coordinates": Variant(does.other_coordinates, _resizes)},
    "epsilon": {"larger": Variant(does.other_epsilon, _normalises, (1e-4, 0.1))},
    "overwritten": {"garbage": Variant(does.stale_range, _reads_data, _SHARES, at_input=True)},
    "variant": {
        "function": Variant(miscomputing.other_function, _has_sibling),
        "padding": Variant(miscomputing.padded_at_the_end, _pads),
        "no_bias": Variant(miscomputing.without_bias, _has_bias),
    },
    "inputs_swapped": {
        "operands": Variant(miscomputing.last_inputs_exchanged, _has_ordered_inputs)
    },
    "accumulator": {"narrow": Variant(miscomputing.narrow_accumulator, _sums_long)},
    "biased_rounding": {"down": Variant(miscomputing.rounded_down, _is_exact, (1.7, 1.9))},
    "leak": {"select": Variant(miscomputing.selected_by_product, _selects_beside_inf)},
    "not_written": {"zero": Variant(miscomputing.never_written, _has_channels)},
    "invalid_result": {"index": Variant(miscomputing.next_index, _ranks)},
    "noise": {
        "relative": Variant(does.relative_noise, _computes, (5e-4, 0.2)),
        "added": Variant(does.added_noise, _computes, (5e-4, 0.2)),
    },
}
