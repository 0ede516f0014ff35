"""Settings that differ between two runs. However many tensors one changes, it is one finding."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from opdiff.core import thresholds
from opdiff.core.messages import Message

# These decide the update. The others choose a kernel, such as `fused`, or only count.
_OF_OPTIMISER = (
    *("lr", "weight_decay", "betas", "eps", "momentum", "dampening", "nesterov"),
    *("alpha", "centered", "amsgrad", "maximize"),
)


def of_optimiser(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> list[Message]:
    keys = [*_OF_OPTIMISER, *(["decoupled_weight_decay"] if theirs.get("weight_decay") else [])]
    return differing({key: ours[key] for key in keys if key in ours}, theirs)


def differing(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> list[Message]:
    """A phrase for each setting that both sides have, with other values."""
    return [
        Message("training.setting", name=key, ours=str(value), theirs=str(theirs[key]))
        for key, value in ours.items()
        if key in theirs and not _are_alike(value, theirs[key])
    ]


def of_runs(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> str:
    """A note on the versions, dtypes, seeds and flags that differ, or nothing."""
    unset = dict.fromkeys((*ours, *theirs), "-") if ours and theirs else {}
    found = differing(unset | dict(ours), unset | dict(theirs))
    return Message("training.run_settings", settings=found) if found else ""


def _are_alike(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, list | tuple) and isinstance(theirs, list | tuple):
        return len(ours) == len(theirs) and all(map(_are_alike, ours, theirs))
    if isinstance(ours, float) and isinstance(theirs, float):  # one may have been a float32 tensor
        return math.isclose(ours, theirs, rel_tol=thresholds.FLOAT32_STEP)
    return bool(ours == theirs)
