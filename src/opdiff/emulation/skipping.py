"""Whether a model survives int8, what each layer costs, and which few layers mend it as floats."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from opdiff.core.dtypes import Array
from opdiff.core.quality import LayerLoss, OutputKind, OutputQuality
from opdiff.diagnosis.outputs.of_samples import SampledOutputs, relative_error, sampled_outputs
from opdiff.emulation.quantisation import Calibration, Int8Layer, Range, quantise
from opdiff.emulation.requantisation import PRODUCTS
from opdiff.emulation.trace import Trace, evaluate
from opdiff.frameworks.onnx_model import OnnxModel
from opdiff.frameworks.onnx_nodes import reads
from opdiff.remedies.fewest import fewest
from opdiff.remedies.mending import SkipList, SkipTrial

Values = Mapping[str, Array]
_CLEAR_CURE = 0.25  # of the error, that the skipped layers should leave at most
_MOST_TRIALS = 16  # after which the list is still confirmed, but may be longer than it need be


@dataclass(frozen=True)
class Int8Prediction:
    broken: Mapping[str, str]  # the outputs that int8 spoils, and why
    outputs: tuple[OutputQuality, ...]
    error: float  # the largest of the outputs' relative errors, over all samples
    worst_sample: int
    layers: tuple[LayerLoss, ...]  # the costliest first, measured on the worst sample
    skip: tuple[str, ...]  # layers that restore every output as floats; empty if none are needed
    error_after: float  # with those layers skipped


def predict_int8(
    model: OnnxModel, samples: Sequence[Values], kinds: Mapping[str, OutputKind]
) -> tuple[Int8Prediction, Calibration]:
    """Predict what int8 does to the outputs. What float16 adds is another prediction."""
    search = _SkipSearch(model, samples, kinds)
    full = search.without(())
    layers = search.mixer.losses(samples[full.worst_sample])
    skip = search.to_skip({each.op: each.cost for each in layers})
    after = search.without(skip)
    prediction = Int8Prediction(
        full.broken, full.outputs, full.error, full.worst_sample, tuple(layers), skip, after.error
    )
    return prediction, Calibration(search.ranges)


def tested_skip_list(model: OnnxModel, sample: Values, trial: SkipTrial) -> SkipList | None:
    """For a device's own layers and scales. None if emulation does not spoil the outputs."""
    known = (x for x in trial.ranges.items() if x[0] in model.by_name)
    ranges = {model.by_name[layer].input[0]: span for layer, span in known}
    search = _SkipSearch(model, [sample], trial.kinds, ranges)
    costs = {name: cost for name, cost in trial.costs.items() if name in search.mixer.layers}
    floats = tuple(name for name in search.mixer.layers if name not in costs)
    if not (skip := search.to_skip(costs, floats)):
        return None
    before, after = (search.without((*floats, *more)) for more in ((), skip))
    return None if after.broken else SkipList(skip, floats, before.error, after.error)


class _SkipSearch:
    def __init__(
        self,
        model: OnnxModel,
        samples: Sequence[Values],
        kinds: Mapping[str, OutputKind],
        stated: Mapping[str, Range] | None = None,
    ) -> None:
        """Values that have no `stated` range are calibrated on the samples."""
        self._model, self._samples, self._kinds = model, samples, kinds
        self.ranges: dict[str, Range] = {}
        self._expected = [_calibrated(model, sample, self.ranges) for sample in samples]
        self.ranges |= stated or {}
        self.mixer = _Mixer(model, samples[0], Calibration(self.ranges))
        self._tried: dict[frozenset[str], SampledOutputs] = {}

    def without(self, skipped: Collection[str]) -> SampledOutputs:
        if (key := frozenset(skipped)) not in self._tried:
            results = [self.mixer.outputs(x, self.mixer.layers.keys() - key) for x in self._samples]
            found = sampled_outputs(self._model, results, self._expected, "int8", self._kinds)
            self._tried[key] = found
        return self._tried[key]

    def to_skip(self, costs: Mapping[str, float], floats: Sequence[str] = ()) -> tuple[str, ...]:
        """Of the layers that have a cost, the fewest that mend the outputs, the costliest first."""
        if not (full := self.without(floats)).broken:
            return ()

        def is_enough(most: float, skipped: Collection[str]) -> bool:
            # One run can be lucky, so the layers' separate effects must add up to as little.
            if math.hypot(*(cost for name, cost in costs.items() if name not in skipped)) > most:
                return False
            found = self.without((*floats, *skipped))
            return not found.broken and found.error <= most

        # A result that only just passes is a poor cure, unless a clear one takes most layers.
        cheapest_first = sorted(costs, key=costs.__getitem__)
        most, layers = full.error * _CLEAR_CURE, cheapest_first[len(costs) // 2 :]
        if not is_enough(most, layers):
            most, layers = math.inf, cheapest_first
        return tuple(reversed(fewest(layers, partial(is_enough, most), _MOST_TRIALS)))


def _calibrated(model: OnnxModel, sample: Values, ranges: dict[str, Range]) -> Values:
    """The float model's outputs. `ranges` widen to hold this sample's values."""
    trace = Trace(model, sample)
    for node in trace.nodes:
        if node.op_type in PRODUCTS:
            value, (low, high) = trace[node.input[0]], ranges.get(node.input[0], (0.0, 0.0))
            ranges[node.input[0]] = min(low, value.low), max(high, value.high)
    return trace.outputs


class _Mixer:
    """Runs the model with any choice of layers in int8."""

    def __init__(self, model: OnnxModel, sample: Values, calibration: Calibration) -> None:
        self.model, self.quantised = model, quantise(Trace(model, sample), calibration)
        self.layers = {layer.name: layer for layer in self.quantised.layers}

    def outputs(self, sample: Values, chosen: Collection[str]) -> Values:
        wanted = set(self.model.outputs)
        found = {k: v for k, v in self._values(sample, chosen, None) if k in wanted}
        return {name: found[name] for name in self.model.outputs if name in found}

    def losses(self, sample: Values) -> list[LayerLoss]:
        sound = dict(sample)
        for _, made in evaluate(self.model, sample):
            sound |= made
        ends = {layer.output for layer in self.layers.values()}
        accumulated = {
            name: relative_error(array, sound[name])
            for name, array in self._values(sample, self.layers, None)
            if name in ends
        }
        losses = []
        for name, layer in self.layers.items():
            errors = {
                value: relative_error(array, sound[value])
                for value, array in self._values(sample, [name], sound)
                if value == layer.output or value in self.model.outputs
            }
            effect = max(errors.get(value, 0.0) for value in self.model.outputs)
            losses.append(LayerLoss(name, errors[layer.output], accumulated[layer.output], effect))
        return sorted(losses, key=lambda each: -each.cost)

    def _values(
        self, sample: Values, chosen: Collection[str], sound: Values | None
    ) -> Iterator[tuple[str, Array]]:
        """Each value as it is made. With `sound`, only those that the chosen layers change."""
        model, held, changed = self.model, dict(sound or sample), set[str]()
        layers = {self.layers[name].plain[0].name: self.layers[name] for name in chosen}
        folded = {node.name for layer in layers.values() for node in layer.plain[1:]}
        for node in model.nodes:
            if node.name in layers:
                made = self._in_int8(layers[node.name], held)
            elif node.name in folded or model.is_constant(node.output[0]):
                continue
            elif sound is None or not changed.isdisjoint(reads(node)):
                made = model.run([node], held)
            else:
                continue
            held |= made
            changed.update(made)
            yield from made.items()
            for value in reads(node):
                if model.consumers[value][-1] is node:
                    held.pop(value, None)

    def _in_int8(self, layer: Int8Layer, held: Values) -> dict[str, Array]:
        model = self.quantised.model
        nodes = [model.by_name[node.name] for node in layer.quantised]
        return model.run(nodes, {layer.input: held[layer.input]}, [layer.output])
