"""A fault that would change nothing is drawn again: it may land on padding, or on zeros."""

import itertools
from collections.abc import Callable

import numpy as np

from opdiff.core.dtypes import Array
from opdiff.emulation.compiler import Instruction
from opdiff.emulation.device import EmulatedChip
from opdiff.emulation.planting import Fault, Planter, variant_of
from opdiff.emulation.storage import Buffer

_OPERATORS = 8  # each try runs the model as far as its operator
_PLACES = 200  # 10 values in a padded block of 256 are all but surely hit
_ELEMENTS = 2**22  # in all tries together, as a large tensor has little padding
_NEXT_SEED = 1_000_003  # callers count seeds up by 1, and must not meet a redrawn one


class Replanter(Planter):
    """Moves its fault within the tensor until some value changes."""

    def __call__(
        self, device: EmulatedChip, step: Instruction, inputs: list[Buffer], sound: Buffer
    ) -> Array:
        may_move = not variant_of(self.fault).rescale
        for _ in range(min(_PLACES, _ELEMENTS // max(sound.values.size, 1)) * may_move + 1):
            faulty = super().__call__(device, step, inputs, sound)
            if not np.array_equal(faulty.ravel(), sound.widened.ravel()):
                break
            self.fault = self.fault._replace(seed=self.fault.seed + _NEXT_SEED)
        return faulty


def effective(device: EmulatedChip, drawn: Callable[[int], Fault], seed: int) -> Fault:
    """The first of the settled faults `drawn(seed)`, ... whose effect is beyond rounding."""
    for each in itertools.islice(itertools.count(seed, _NEXT_SEED), _OPERATORS):
        fault = drawn(each)
        if variant_of(fault).rescale:  # the model is changed so that it shows
            return fault
        planter = Replanter(fault)
        next(done for done in device.run([planter]) if done.step.op.name == fault.op)
        if planter.planted.is_beyond_rounding:
            return fault
    return drawn(seed)
