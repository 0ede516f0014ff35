"""How much of int8's error the skip list removes, as onnxruntime's quantiser finds it.

    python -m benchmarks.skip_list [MODEL]

Beside it are as many layers, chosen by the activation errors of onnxruntime's qdq_loss_debug.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks import models, ort_quantiser
from opdiff.emulation.skipping import predict_int8
from opdiff.frameworks.onnx_model import OnnxModel


def debug_ranking(path, quantised, feeds, inputs, folder):
    """The layers by their input's signal-to-noise ratio: its own, and across the two models."""
    from onnxruntime.quantization import qdq_loss_debug as debug

    collected = []
    for model in (quantised, path):
        debug.modify_model_output_intermediate_tensors(model, folder / "augmented.onnx")
        samples = ort_quantiser.Samples([feeds])
        collected.append(debug.collect_activations(str(folder / "augmented.onnx"), samples))
    errors = debug.compute_activation_error(debug.create_activation_matching(*collected))
    return {
        key: sorted(inputs, key=lambda x, key=key: errors.get(inputs[x], {}).get(key, np.inf))
        for key in ("qdq_err", "xmodel_err")
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="wav2vec2", choices=models.MODELS)
    name = parser.parse_args().model
    path, feeds = models.model_path(name), models.inputs(name)
    model, start = OnnxModel.load(path), time.process_time()
    found, _ = predict_int8(model, [feeds], {})
    print(f"opdiff: {len(found.skip)} of {len(found.layers)} layers", end=" ")
    print(f"in {time.process_time() - start:.0f} s of CPU")
    print(f"Its own emulation: {found.error:.1%} -> {found.error_after:.1%}", flush=True)
    inputs = {each.op: model.by_name[each.op].input[0] for each in found.layers}
    expected = ort_quantiser.outputs(path, feeds)[0]
    del model
    with tempfile.TemporaryDirectory() as scratch:
        target = Path(scratch, "quantised.onnx")

        def error(skipped):
            ort_quantiser.quantise(path, target, [feeds], [x for x in inputs if x not in skipped])
            actual = ort_quantiser.outputs(target, feeds)[0]
            return np.linalg.norm(actual - expected) / np.linalg.norm(expected)

        full, start = error(()), time.process_time()
        rankings = debug_ranking(path, target, feeds, inputs, Path(scratch))
        print(f"qdq_loss_debug ranks in {time.process_time() - start:.0f} s of CPU")
        lists = {"opdiff": found.skip} | {k: v[: len(found.skip)] for k, v in rankings.items()}
        for title, skipped in lists.items():
            left = error(skipped)
            print(f"{title}: {full:.1%} -> {left:.1%}, {1 - left / full:.0%} removed", flush=True)


if __name__ == "__main__":
    main()
