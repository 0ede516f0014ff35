"""Whether a model survives int8, what each layer costs, and which few layers mend it as floats."""

from __future__ import annotations

import bisect
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from opdiff.core.dtypes import Array
from opdiff.core.quality import LayerLoss, OutputKind, OutputQuality
from opdiff.diagnosis.outputs.of_samples import SampledOutputs, relative_error, sampled_outputs
from opdiff.emulation.quantisation import Calibration, Int8Layer, Range, quantise
from opdiff.emulation.requantisation import PRODUCTS
from opdiff.emulation.trace import Trace, evaluate
from opdiff.frameworks.onnx_model import OnnxModel
from opdiff.frameworks.onnx_nodes import reads

Values = Mapping[str, Array]
_CLEAR_CURE = 0.25  # of the error, that the skipped layers should leave at most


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
    ranges: dict[str, Range] = {}
    expected = [_calibrated(model, sample, ranges) for sample in samples]
    mixer = _Mixer(model, samples[0], Calibration(ranges))
    names = list(mixer.layers)
    tried: dict[frozenset[str], SampledOutputs] = {}

    def without(skipped: Collection[str]) -> SampledOutputs:
        if (key := frozenset(skipped)) not in tried:
            results = [mixer.outputs(sample, set(names) - key) for sample in samples]
            tried[key] = sampled_outputs(model, results, expected, "int8", kinds)
        return tried[key]

    full = without(())
    layers = mixer.losses(samples[full.worst_sample])
    order = [each.op for each in layers]

    def fewest(most: int, error: float) -> int:
        def is_mended(count: int) -> bool:
            # One run can be lucky, so the layers' separate effects must add up to as little.
            if math.hypot(*(each.cost for each in layers[count:])) > error:
                return False
            found = without(order[:count])
            return not found.broken and found.error <= error

        return bisect.bisect_left(range(most + 1), True, 1, key=is_mended)

    count = 0
    if full.broken:
        # A result that only just passes is a poor cure, unless a clear one takes most layers.
        half = (len(order) + 1) // 2
        if (count := fewest(half, full.error * _CLEAR_CURE)) > half:
            count = fewest(len(order), math.inf)
    skip = tuple(order[:count])
    after = without(skip)
    prediction = Int8Prediction(
        full.broken, full.outputs, full.error, full.worst_sample, tuple(layers), skip, after.error
    )
    return prediction, Calibration(ranges)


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
