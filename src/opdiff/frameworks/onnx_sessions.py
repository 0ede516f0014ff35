"""onnxruntime's sessions, set up to be many and to run their nodes just as they are written."""

import os
from contextlib import suppress
from functools import cache
from typing import Any

from onnx import ModelProto

_THREADED = frozenset({"Conv", "ConvInteger", "ConvTranspose", "Gemm", "MatMul", "MatMulInteger"})


def session_of(model: ModelProto, reuse_memory: bool = False) -> Any:
    ort = _runtime()
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    # Sessions are many, and each would keep its own arena and threads.
    options.enable_cpu_mem_arena = False
    heavy = any(node.op_type in _THREADED for node in model.graph.node)
    options.intra_op_num_threads = min(4, os.cpu_count() or 1) if heavy else 1
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if reuse_memory:
        _register_arena()
        options.add_session_config_entry("session.use_env_allocators", "1")
    return ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def _runtime() -> Any:
    # Users' models are confidential, and by default it reports on them to Microsoft.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime as ort

    ort.disable_telemetry_events()  # for older builds, and callers who imported it first
    return ort


@cache
def _register_arena() -> None:
    """Without it, the system clears new pages for every result. It can never be removed."""
    ort = _runtime()
    kind = ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR
    with suppress(RuntimeError):  # the caller has registered one
        memory = ort.OrtMemoryInfo("Cpu", kind, 0, ort.OrtMemType.DEFAULT)
        ort.create_and_register_allocator(memory, ort.OrtArenaCfg({}))
