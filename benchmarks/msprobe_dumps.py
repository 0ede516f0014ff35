"""Real msprobe dumps of pretrained language models: healthy, and with one fault each."""

from __future__ import annotations

import json
import os
import sys
import tempfile
import traceback
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

TEXTS = (
    "The river had risen in the night, and by morning the lower fields lay under water.",
    "def mean(values):\n    return sum(values) / len(values)  # fails for an empty list",
    "In 1905 a clerk at the patent office in Bern published four papers on physics.",
    "Heat the oil in a wide pan, add the onions, and stir until they are soft and golden.",
    "SELECT name, COUNT(*) FROM orders WHERE total > 250 GROUP BY name ORDER BY 2 DESC;",
    "Dear Ms Okafor, thank you for your letter of 3 March. We are sorry that the parcel came "
    "late, and that one of the cups was broken. A new one will be sent to you this week.",
    "Why is the sky blue?",
    "The committee met on Tuesday, but could not agree on next year's budget for the library.",
    "If x + 2y = 11 and x - y = 2, then y = 3, and therefore x = 5.",
    "The night train to Vienna leaves at ten, and the dining car closes an hour later.",
    "for (int i = 0; i < n; i++) { total += price[i] * count[i]; }",
    "Bees find flowers by their colour and scent, and tell the hive where they are by dancing. "
    "A good source of nectar can bring hundreds of workers within an hour.",
    "Translate into French: good morning.",
    "She opened the box, looked inside for a long time, and closed it without a word.",
    "Shares fell by 2.4% on Monday, after the bank raised its rate to 5.25%.",
)
aten: Any = torch.ops.aten  # msprobe does not see these calls, as it does not see into a kernel


class OtherDevice(TorchDispatchMode):
    """A healthy second device. It sums each matrix product in two halves, rounding each."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is aten.addmm.default:
            product = self.__torch_dispatch__(aten.mm.default, types, args[1:])
            return aten.add.Tensor(product, args[0])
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


def _other_epsilon(module: Any) -> None:
    setattr(module, "eps" if hasattr(module, "eps") else "variance_epsilon", 1.0)


def _other_activation(module: Any) -> None:
    module.forward = aten.silu.default if "GELU" in type(module).__name__ else aten.gelu.default


def _wrong_backward(module: Any) -> None:
    inner = module.forward
    module.forward = lambda x: inner(_HalfGradient.apply(x))


def _wrong_scale(module: Any) -> None:
    module.scaling *= 2**0.5


def _not_causal(module: Any) -> None:
    inner = module.forward
    module.forward = lambda *args, **given: inner(
        *args, **given | {"attention_mask": aten.triu.default(given["attention_mask"], 2)}
    )


class Fault(NamedTuple):
    module: str  # within a layer of Llama
    plant: Callable[[Any], object]


FAULTS = {
    "epsilon": Fault("post_attention_layernorm", _other_epsilon),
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


class Model(NamedTuple):
    source: str
    layers: int
    path: str  # of its layers
    names: dict[str, str]  # of the modules that Llama names otherwise


MODELS = {
    "smollm2": Model("HuggingFaceTB/SmolLM2-135M-Instruct", 30, "model.layers", {}),
    "gpt2": Model(
        "distilbert/distilgpt2",
        6,
        "transformer.h",
        {"post_attention_layernorm": "ln_2", "self_attn": "attn", "act_fn": "act"}
        | dict.fromkeys(("q_proj", "k_proj", "v_proj"), "c_attn")
        | dict.fromkeys(("gate_proj", "up_proj"), "c_fc")
        | dict.fromkeys(("o_proj", "down_proj"), "c_proj"),
    ),
}


class Job(NamedTuple):
    model: str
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
        model, parts = MODELS[self.model], FAULTS[self.kind].module.split(".")
        return ".".join([model.path, str(self.layer), *(model.names.get(x, x) for x in parts)])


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
    if not (jobs := [job for job in jobs if not (root / job.name).exists()]):
        return
    import msprobe.pytorch  # noqa: F401  (once, for all the children)
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.set_num_threads(1)
    for name, dtype in dict.fromkeys((job.model, job.dtype) for job in jobs):
        tokenizer = AutoTokenizer.from_pretrained(MODELS[name].source)
        texts = [tokenizer(text, return_tensors="pt").input_ids for text in TEXTS]
        model = AutoModelForCausalLM.from_pretrained(
            MODELS[name].source, dtype=getattr(torch, dtype), attn_implementation="eager"
        )
        for job in (job for job in jobs if (job.model, job.dtype) == (name, dtype)):
            forked(partial(_dump, model, texts[job.text], job, root / job.name), root / "log")


def _dump(model: Any, tokens: Any, job: Job, target: Path) -> None:
    from msprobe.pytorch import PrecisionDebugger

    folder = Path(tempfile.mkdtemp(dir=target.parent))  # so that no half-made dump is kept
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
    folder.rename(target)
