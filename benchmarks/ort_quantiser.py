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


def quantise(model, target, samples, skipped=(), like_amct=False, **options):
    """Write a QDQ model. `like_amct`: only the inputs and weights of layers that have weights."""
    logging.getLogger().setLevel(logging.ERROR)
    if like_amct:
        extra = {"OpTypesToExcludeOutputQuantization": PRODUCTS, "MatMulConstBOnly": True}
        options |= {"op_types_to_quantize": PRODUCTS, "extra_options": extra}
    quantization.quantize_static(
        model, target, Samples(samples), per_channel=True, nodes_to_exclude=[*skipped], **options
    )
    return target


def outputs(model, feeds):
    return InferenceSession(model, providers=["CPUExecutionProvider"]).run(None, feeds)
