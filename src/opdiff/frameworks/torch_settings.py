"""The settings that can change what a run computes.

The list is fixed, because a recording is passed on, and the environment holds secrets.
"""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from operator import attrgetter
from typing import Any

import torch

from opdiff.core.calls import Scalar

_LIBRARIES = ("torch", "torch_npu", "transformers")
_FLAGS = (  # below `torch`; those that are functions are called
    "initial_seed",
    "are_deterministic_algorithms_enabled",
    "get_float32_matmul_precision",
    "backends.cudnn.deterministic",
    "backends.cudnn.benchmark",
    "backends.cudnn.allow_tf32",
    "backends.cuda.matmul.allow_bf16_reduced_precision_reduction",
    "backends.cuda.matmul.allow_fp16_reduced_precision_reduction",
    "npu.conv.allow_hf32",
    "npu.matmul.allow_hf32",
)
_VARIABLES = (
    "CLOSE_MATMUL_K_SHIFT",
    "CUBLAS_WORKSPACE_CONFIG",
    "HCCL_DETERMINISTIC",
    "INF_NAN_MODE_ENABLE",
    "NVIDIA_TF32_OVERRIDE",
)


def settings_of(model: Any) -> dict[str, Scalar]:
    """Call it as the model is called, for autocast is on only then."""
    weights = list(model.parameters())
    kinds = sorted({x.device.type for x in weights}) or ["cpu"]
    found: dict[str, Scalar] = {
        "device": " ".join(kinds),
        "dtype": " ".join(sorted({_named(x.dtype) for x in weights})),
        "autocast": _named(autocast_of(kinds[0]) or "off"),
        "ranks": ranks(),
    }
    found |= {x: str(sys.modules[x].__version__) for x in _LIBRARIES if x in sys.modules}
    for name in _FLAGS:
        # This build lacks it, or PyTorch refuses it because its newer form was set.
        with suppress(AttributeError, RuntimeError):
            value = attrgetter(name)(torch)
            found[f"torch.{name}"] = str(value() if callable(value) else value)
    return found | {name: ascii(os.environ[name]) for name in _VARIABLES if name in os.environ}


def autocast_of(device: str) -> Any:
    """The dtype of autocast on that kind of device, or None if it is off."""
    is_on = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_on else None


def ranks() -> int:
    return torch.distributed.get_world_size() if _is_distributed() else 1


def rank() -> int:
    return torch.distributed.get_rank() if _is_distributed() else int(os.environ.get("RANK", 0))


def _is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _named(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")
