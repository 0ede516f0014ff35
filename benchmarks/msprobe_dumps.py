"""Real msprobe dumps of a pretrained language model: healthy, and with one fault each."""

from __future__ import annotations

import json
import os
import sys
import traceback
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = (
    "The river had risen in the night, and by morning the lower fields lay under water.",
    "def mean(values):\n    return sum(values) / len(values)  # fails for an empty list",
    "In 1905 a clerk at the patent office in Bern published four papers on physics.",
)
aten: Any = torch.ops.aten  # msprobe does not see these calls, as it does not see into a kernel


class OtherDevice(TorchDispatchMode):
    """A healthy second device. It sums each matrix product in two halves, rounding each."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op not in (aten.mm.default, aten.bmm.default) or args[0].shape[-1] < 2:
            return op(*args, **(kwargs or {}))
        half, cut = args[0].shape[-1] // 2, aten.slice.Tensor
        ends = ((0, half), (half, None))
        return aten.add.Tensor(*(op(cut(args[0], -1, *x), cut(args[1], -2, *x)) for x in ends))


class _HalfGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Any) -> Any:
        return aten.clone.default(x)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        return aten.mul.Scalar(gradient, 0.5)


def _after(change: Callable[[Any], Any], module: Any) -> None:
    inner = module.forward
    module.forward = lambda x: change(inner(x))


def _filled(value: float, count: int, x: Any) -> Any:
    return aten.index_fill.int_Scalar(x, -1, aten.arange.default(count), value)


def _other_activation(module: Any) -> None:
    module.forward = aten.gelu.default


def _wrong_backward(module: Any) -> None:
    inner = module.forward
    module.forward = lambda x: inner(_HalfGradient.apply(x))


def _wrong_scale(module: Any) -> None:
    module.scaling *= 2**0.5


def _not_causal(module: Any) -> None:
    inner = module.forward
    module.forward = lambda **given: inner(
        **given | {"attention_mask": aten.triu.default(given["attention_mask"], 2)}
    )


class Fault(NamedTuple):
    module: str  # within a layer
    plant: Callable[[Any], object]


FAULTS = {
    "epsilon": Fault("post_attention_layernorm", lambda m: setattr(m, "variance_epsilon", 1.0)),
    "gain": Fault("mlp.down_proj", partial(_after, lambda x: aten.mul.Scalar(x, 1.05))),
    "offset": Fault("self_attn.v_proj", partial(_after, lambda x: aten.add.Scalar(x, 0.1))),
    "clipped": Fault("mlp.gate_proj", partial(_after, lambda x: aten.clamp.default(x, -2, 2))),
    "lost_block": Fault("self_attn.q_proj", partial(_after, partial(_filled, 0.0, 64))),
    "nan": Fault("self_attn.o_proj", partial(_after, partial(_filled, float("nan"), 1))),
    "activation": Fault("mlp.act_fn", _other_activation),
    "attention_scale": Fault("self_attn", _wrong_scale),
    "mask": Fault("self_attn", _not_causal),
    "weight": Fault("self_attn.k_proj", lambda m: m.weight.data.mul_(1.1)),
    "rows_rolled": Fault("mlp.up_proj", partial(_after, lambda x: aten.roll.default(x, [1], [2]))),
    "backward": Fault("mlp.act_fn", _wrong_backward),
    "weight_gradient": Fault(
        "mlp.up_proj", lambda m: m.weight.register_hook(lambda g: aten.mul.Scalar(g, 2))
    ),
}


class Job(NamedTuple):
    dtype: str
    level: str
    text: int
    kind: str  # "reference", "healthy" or a fault
    layer: int = 0

    @property
    def name(self) -> str:
        return "-".join(map(str, self))

    @property
    def module(self) -> str:
        return f"model.layers.{self.layer}.{FAULTS[self.kind].module}"


def forked(work: Callable[[], object], log: Path) -> float:
    """Its seconds of CPU. msprobe's debugger can be made only once in a process."""
    sys.stdout.flush()
    if (child := os.fork()) == 0:
        with log.open("a") as file:
            for stream in (1, 2):
                os.dup2(file.fileno(), stream)
        try:
            work()
        except BaseException:
            traceback.print_exc()
        sys.stdout.flush()
        os._exit(0)
    usage = os.wait4(child, 0)[2]
    return usage.ru_utime + usage.ru_stime


def make(jobs: list[Job], root: Path) -> None:
    """Each job's dump is in `root / job.name`. Those that are there already are kept."""
    if not (jobs := [job for job in jobs if not any((root / job.name).glob("step0/*/dump.json"))]):
        return
    import msprobe.pytorch  # noqa: F401  (once, for all the children)
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.set_num_threads(1)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    texts = [tokenizer(text, return_tensors="pt").input_ids for text in TEXTS]
    for dtype in dict.fromkeys(job.dtype for job in jobs):
        model = AutoModelForCausalLM.from_pretrained(
            MODEL, dtype=getattr(torch, dtype), attn_implementation="eager"
        )
        for job in (job for job in jobs if job.dtype == dtype):
            forked(partial(_dump, model, texts[job.text], job, root / job.name), root / "log")


def _dump(model: Any, tokens: Any, job: Job, folder: Path) -> None:
    from msprobe.pytorch import PrecisionDebugger

    folder.mkdir(0o750, exist_ok=True)
    settings = {"task": "statistics", "dump_path": str(folder), "level": job.level}
    (config := folder / "config.json").write_text(json.dumps(settings | {"statistics": {}}))
    config.chmod(0o640)
    if job.kind in FAULTS:
        FAULTS[job.kind].plant(model.get_submodule(job.module))
    debugger = PrecisionDebugger(config_path=str(config))
    with nullcontext() if job.kind == "reference" else OtherDevice():
        debugger.start(model=model)
        model(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
        debugger.stop()
        debugger.step()
