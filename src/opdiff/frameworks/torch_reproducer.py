"""One operator's arguments, and a script that runs it on them with nothing but PyTorch."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from opdiff.core.files import publish, publishing

SCRIPT, _DATA = "reproduce.py", "operator.pt"
_TEXT = '''"""Runs one operator on the arguments that it had, beside the CPU's result in float32."""

from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

saved = torch.load(Path(__file__).with_name("operator.pt"), weights_only=True)
if saved["namespace"] == "npu" or any(x.startswith("npu") for x, _ in saved["layouts"]):
    import torch_npu  # noqa: F401
layouts = iter(saved["layouts"])


def on_device(tensor):
    device, strides = next(layouts)
    if 0 in strides:
        return tensor.to(device)
    placed = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=device)
    return placed.copy_(tensor)


args, kwargs = tree_map_only(torch.Tensor, on_device, (saved["args"], saved["kwargs"]))
library = getattr(torch.ops, saved["namespace"])
operator = getattr(getattr(library, saved["name"]), saved["overload"])
results = [x for x in tree_leaves(operator(*args, **kwargs)) if isinstance(x, torch.Tensor)]
given = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
results += [given[k] for k in saved["written"] if not any(given[k] is x for x in results)]
print(operator)
for slot, expected in enumerate(saved["expected"]):
    for label, values in (("recorded", saved["actual"][slot]), ("now", results[slot])):
        if values.shape != expected.shape:
            print(f"result {slot}, {label}: shape {values.shape}, not {expected.shape}")
            continue
        error = (values.cpu().double() - expected.double()).norm() / expected.double().norm()
        print(f"result {slot}, {label}: {error:.3%} from the CPU")
'''


def write(folder: Path, function: Any, content: dict[str, Any]) -> None:
    name, overload = function.__name__.split(".")
    with publishing(folder / _DATA) as draft, draft.open("wb") as stream:
        named = {"namespace": function.namespace, "name": name, "overload": overload}
        torch.save(named | content, stream)
    publish(folder / SCRIPT, _TEXT)


def arguments_in(folder: Path) -> tuple[Any, Any]:
    saved = torch.load(folder / _DATA, weights_only=True)
    return saved["args"], saved["kwargs"]
