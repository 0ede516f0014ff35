"""What runs ONNX nodes just as they are written: onnxruntime, or else `onnx.reference`."""

import os
from collections.abc import Mapping
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any, Literal, NamedTuple, cast

import numpy as np
from onnx import ModelProto, NodeProto, checker, defs, shape_inference

from opdiff.engine.apart import call_apart
from opdiff.frameworks.onnx_nodes import bodies

# In this process, in one that may die, or by `onnx.reference` in one that may die.
Way = Literal["here", "apart", "second_reading"]

_THREADED = frozenset({"Conv", "ConvInteger", "ConvTranspose", "Gemm", "MatMul", "MatMulInteger"})


def session_for(model: ModelProto, way: Way = "here", reuse_memory: bool = False) -> Any:
    """Something with the `run` of onnxruntime's sessions."""
    if way == "here":
        return _Either(model, reuse_memory)
    return _Apart(model.SerializeToString(), way == "second_reading")


class _Either:
    """onnxruntime, and from its first refusal that is not about the inputs, `onnx.reference`."""

    def __init__(self, model: ModelProto, reuse_memory: bool) -> None:
        self._model, self._reuse_memory, self._session = model, reuse_memory, cast(Any, None)

    @property
    def is_evaluated(self) -> bool:
        return isinstance(self._session, _Evaluator)

    def run(self, outputs: None, feeds: Mapping[str, Any]) -> Any:
        try:
            self._session = self._session or session_of(self._model, self._reuse_memory)
            return self._session.run(outputs, feeds)
        except Exception as error:  # onnxruntime's errors share no narrower base
            if not (isinstance(error, MemoryError) or "INVALID_ARGUMENT" in str(error)):
                with suppress(Exception):  # if both refuse, onnxruntime's complaint is clearer
                    evaluator = _Evaluator(self._model)
                    results, self._session = evaluator.run(outputs, feeds), evaluator
                    return results
            raise


class _Evaluator:
    """`onnx.reference`: the standard's own operators, in NumPy."""

    def __init__(self, model: ModelProto) -> None:
        from onnx.reference import ReferenceEvaluator

        context = checker.C.CheckerContext()  # the evaluator itself checks nothing
        context.ir_version = model.ir_version
        context.opset_imports = opsets = {x.domain: x.version for x in model.opset_import}
        for node in model.graph.node:
            if not bodies(node):  # which the checker cannot see alone
                checker.check_node(node, context)
        shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
        nodes = [*model.graph.node, *(x for function in model.functions for x in function.node)]
        if not all(_keeps_defaults(node, opsets) for node in nodes):
            raise NotImplementedError("an older meaning of an operator")
        self._evaluator = ReferenceEvaluator(model)

    def run(self, outputs: None, feeds: Mapping[str, Any]) -> list[Any]:
        with np.errstate(all="ignore"):
            results = self._evaluator.run(outputs, dict(feeds))
        return [np.asarray(x) if isinstance(x, np.generic) else x for x in results]


def _keeps_defaults(node: NodeProto, opsets: Mapping[str, int]) -> bool:
    """Whether no later version of its operator changed a default.

    The evaluator then applies the new meaning to the old version, as to Softmax of opset 11.
    """
    if defs.has(node.op_type, node.domain):
        used = defs.get_schema(node.op_type, opsets[node.domain], node.domain)
        schemas = (used, defs.get_schema(node.op_type, node.domain))
        then, now = ({k: x.default_value for k, x in s.attributes.items()} for s in schemas)
        if any(now[name] != then[name] for name in then.keys() & now.keys()):
            return False
    return all(_keeps_defaults(x, opsets) for body in bodies(node) for x in body.node)


class _Apart(NamedTuple):
    model: bytes
    is_second_reading: bool
    is_evaluated: bool = False

    def run(self, outputs: None, feeds: Mapping[str, Any]) -> Any:
        return call_apart(_run_here, self, feeds)


def _run_here(session: _Apart, feeds: Mapping[str, Any]) -> Any:
    return _opened(session.model, session.is_second_reading).run(None, feeds)


@lru_cache(4)  # each may hold threads
def _opened(serialised: bytes, is_second_reading: bool) -> Any:
    model = ModelProto.FromString(serialised)
    return _Evaluator(model) if is_second_reading else session_of(model)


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
