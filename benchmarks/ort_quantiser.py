"""onnxruntime's own quantiser, as a check that we did not write."""

import logging
import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

from onnxruntime import InferenceSession, quantization

PRODUCTS = ["Conv", "Gemm", "MatMul"]


class Samples(quantization.CalibrationDataReader):
    def __init__(self, samples):
        self.samples = iter(samples)

    def get_next(self):
        return next(self.samples, None)


def quantise(model, target, samples, layers=None):
    """Write a QDQ model. With `layers`, only their inputs and weights are quantised, as by AMCT."""
    logging.getLogger().setLevel(logging.ERROR)
    options = {"per_channel": True}
    if layers:
        extra = {"OpTypesToExcludeOutputQuantization": PRODUCTS}
        options |= {
            "op_types_to_quantize": PRODUCTS,
            "nodes_to_quantize": layers,
            "extra_options": extra,
        }
    quantization.quantize_static(model, target, Samples(samples), **options)
    return target


def outputs(model, feeds):
    return InferenceSession(model, providers=["CPUExecutionProvider"]).run(None, feeds)
