"""The outputs of a run, each put to the judge."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from opdiff.core.calls import is_gradient
from opdiff.core.quality import OutputQuality
from opdiff.core.result import ModelOutput
from opdiff.core.run import Run
from opdiff.core.view import View
from opdiff.diagnosis.flow import Flow, Reading
from opdiff.diagnosis.outputs import kinds
from opdiff.diagnosis.outputs.judge import Assessment, Output, judge_output
from opdiff.diagnosis.outputs.locating import located_outputs
from opdiff.diagnosis.tolerance.settings import Tolerance
from opdiff.formats.calls import AFTER_BACKWARD, GRADIENT

if TYPE_CHECKING:
    from opdiff.replay.sources.model import Model

_LARGEST = 1 << 22  # elements of an output whose quality is reported, as that reads it whole


class RunOutputs:
    def __init__(
        self, flow: Flow, reference: Run, model: Model | None, stated: Mapping[str, str] | None
    ) -> None:
        """Locate the run's outputs. `stated` are the kinds that the user gave, by name."""
        self._flow, self._model = flow, model
        self.located = located_outputs(flow, reference, model)
        self.readings = {each.number: each for each in self.located.readings}
        names = (name for each in self.readings.values() for name in self._names(each))
        # A kind may name an output that the dump lacks, which the verdict will say.
        self._kinds = kinds.checked_kinds(stated, None if self.located.lacking else names)
        self._assessed: dict[int, Assessment] = {}

    @property
    def qualities(self) -> tuple[OutputQuality, ...]:
        found = (self._assessment(x).quality for x in self.readings.values() if self._is_rated(x))
        return tuple(filter(None, found))

    @property
    def named(self) -> tuple[ModelOutput, ...]:
        """The outputs under the model's own names. A weight's gradient is not one."""
        read = (x for x in self.readings.values() if self._is_rated(x) and not self._is_update(x))
        return tuple(ModelOutput(self._names(each)[0], each.row.name) for each in read)

    def spoiled(self, result: Reading) -> str | None:
        """Why a tensor is of no use as an output, or None."""
        return self._assessment(result).spoiled

    def spoiled_beside(self, result: Reading, actual: View, expected: View) -> str | None:
        """Why a part of an output is of no use beside these expected values, or None."""
        pair, output = (actual, expected), self._described(result)
        return judge_output([pair], self.tolerance(result), output).spoiled

    def tolerance(self, result: Reading) -> Tolerance:
        """The tolerance of an output's precision. A tighter one only serves to find faults."""
        usual = self._flow.tolerances[result.row.precision]
        return result.tolerance if result.tolerance.error == usual.error else usual

    def _assessment(self, result: Reading) -> Assessment:
        if result.number not in self._assessed:
            assert result.row.actual and result.row.reference
            self._assessed[result.number] = judge_output(
                [(result.row.actual, result.row.reference)],
                self.tolerance(result),
                self._described(result),
                stats=result.stats,
                with_quality=self._is_rated(result) and result.stats.count <= _LARGEST,
            )
        return self._assessed[result.number]

    def _is_rated(self, result: Reading) -> bool:
        """Whether the report gives its quality. Nobody reads a gradient's best class."""
        return result.number in self.readings and not is_gradient(result.op)

    def _is_update(self, result: Reading) -> bool:
        return self._flow.graph.ops[result.op].type in (GRADIENT, *AFTER_BACKWARD)

    def _described(self, result: Reading) -> Output:
        op, names = self._flow.graph.ops[result.op], self._names(result)
        given = self._kinds if self._is_rated(result) else {}
        kind = next((given[name] for name in (*names, "") if name in given), None)
        return Output(names, (op.type, *op.original_types[-1:]), kind)

    def _names(self, result: Reading) -> list[str]:
        """The model's name for it, its node's, and the compiled operator's."""
        origin, model = result.row.origin, self._model
        value = model.values.get(origin) if model and origin else None
        nodes = [str(origin) if origin.slot else origin.op] if origin else []
        return list(dict.fromkeys(filter(None, (value, *nodes, result.op))))
