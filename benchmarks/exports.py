"""Published weights to ONNX files' bytes. Every model but Piper takes any batch size."""

import io
import warnings
from pathlib import Path

from huggingface_hub import hf_hub_download

from benchmarks.samples import SAMPLE_RATE, SPEECH_SECONDS, TOKENS


def published(repository, file="onnx/model.onnx"):
    return Path(hf_hub_download(repository, file)).read_bytes()


def dinov2(repository):
    # Opset 14 spells LayerNorm out in nine nodes.
    return _traced(_pretrained(repository), "pixel_values", (3, 224, 224), opset=14)


def whisper_encoder(repository):
    """Its window is cut from 30 seconds, since attention's dumps grow with the square of it."""
    from torch.nn import Embedding

    encoder, frames = _pretrained(repository).encoder, 100 * SPEECH_SECONDS
    encoder.config.max_source_positions = frames // 2
    encoder.embed_positions = Embedding.from_pretrained(
        encoder.embed_positions.weight[: frames // 2]
    )
    # Opset 17 has LayerNormalization.
    return _traced(encoder, "input_features", (80, frames), opset=17)


def gpt2(repository):
    """A decoder: causal masks, Gemm and Split, and GELU by tanh."""
    import torch

    # Opset 20 has Gelu. Spelled out, its cube overflows float16 with no fault planted.
    network = _pretrained(repository, activation_function="gelu_pytorch_tanh", use_cache=False)
    forward = network.forward  # without a mask, it looks for packed sequences, which ONNX cannot
    network.forward = lambda ids: forward(ids, attention_mask=torch.ones_like(ids))
    return _traced(network, "input_ids", (TOKENS,), opset=20, dtype=torch.int64)


def vit(repository):
    network = _pretrained(repository, "AutoModelForImageClassification")
    return _traced(network, "pixel_values", (3, 224, 224), opset=17, output="logits")


def wav2vec2(repository):
    network = _pretrained(repository, "AutoModelForCTC")
    return _traced(network, "input_values", (SAMPLE_RATE,), opset=17, output="logits")


def t5_encoder(repository):
    """Its RMSNorm is spelled out, and squares values that are too large for float16."""
    import torch

    network = _pretrained(repository, "T5EncoderModel")
    return _traced(network, "input_ids", (TOKENS,), opset=17, dtype=torch.int64)


def _pretrained(repository, kind="AutoModel", **settings):
    import transformers

    loader = getattr(transformers, kind)
    return loader.from_pretrained(repository, attn_implementation="eager", **settings).float()


def _traced(network, input_name, shape, opset, dtype=None, output="last_hidden_state"):
    import torch

    class OneOutput(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = network

        def forward(self, x):
            return self.model(x)[output]

    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            OneOutput().eval(),
            (torch.zeros(2, *shape, dtype=dtype),),
            file,
            input_names=[input_name],
            output_names=[output],
            dynamic_axes={input_name: {0: "batch"}, output: {0: "batch"}},
            opset_version=opset,
            dynamo=False,
        )
    return file.getvalue()
