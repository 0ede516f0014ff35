"""Each toolchain's own words for a remedy. ATC takes flags; the others are told in the advice."""

from __future__ import annotations

import json
import shlex
from collections.abc import Iterable, Sequence

from opdiff.core.graph import Graph, Op
from opdiff.core.messages import Message, sentences
from opdiff.core.optypes import Trait, traits
from opdiff.core.result import Remedy
from opdiff.formats import keep_dtype

MIXLIST, FUSION, OP_PRECISION = "mixlist.json", "fusion_switch.cfg", "op_precision.ini"
# The compiler runs these passes whatever the switch file says. There are more.
_MANDATORY = frozenset(
    {"BatchNormBnInferFusionPass", "HostBNFusionPass", "TransdataCastFusionPass"}
)
FUSION_SECTIONS = ("GraphFusion", "UBFusion")


def toolchain_of(graph: Graph) -> str:
    """The files tell only a training graph from the rest."""
    is_training = any(traits(op.type) & Trait.UPDATES for op in graph.ops.values())
    return "tensorflow" if is_training else "atc"


def keep_wide(toolchain: str, nodes: Sequence[str], ops: Iterable[Op]) -> Remedy:
    """`ops` are the compiled operators of `nodes`."""
    if toolchain == "atc":
        name = keep_dtype.NAME
        return Remedy("", f"--keep_dtype={name}", name, keep_dtype.encode(nodes))
    if toolchain == "hi3403":
        flag = f"--force_to_cpu={shlex.quote(';'.join(nodes))}"
        return Remedy(Message("remedy.wide_plain", nodes=nodes), flag)
    advice = Message("remedy.wide_mindspore", file=MIXLIST)
    if toolchain == "tensorflow":
        advice = Message("remedy.wide_tensorflow", file=MIXLIST)
    listing = {"black-list": {"to-add": sorted({op.type for op in ops})}}
    return Remedy(advice, None, MIXLIST, _json(listing))


def high_precision(toolchain: str, ops: Sequence[Op]) -> Remedy:
    if toolchain != "atc":
        return Remedy("")
    lines = sorted({f"{' '.join(op.type.split())}=high_precision\n" for op in ops})
    flag = f"--op_precision_mode={OP_PRECISION}"
    return Remedy(Message("remedy.untested"), flag, OP_PRECISION, "".join(["[ByOpType]\n", *lines]))


def no_reuse(toolchain: str) -> Remedy:
    return Remedy("", "--disable_reuse_memory=1" if toolchain == "atc" else None)


def is_fused(op: Op) -> bool:
    return len(set(op.original_names)) > 1 or any(_passes(op))


def no_fusion(toolchain: str, ops: Sequence[Op]) -> Remedy:
    """Turns off the passes that made these operators, or all where the graph does not name them."""
    if toolchain == "hi3403":
        return Remedy(
            Message("remedy.no_fusion"), "--layer_fusion_enable=0 --net_optimize_enable=0"
        )
    switch: dict[str, dict[str, str]] = {}
    mandatory: dict[str, None] = {}
    for passes in map(_passes, ops):
        for section, names in zip(
            FUSION_SECTIONS, passes if any(passes) else (["ALL"],) * 2, strict=True
        ):
            for name in names:
                if name in _MANDATORY:
                    mandatory[name] = None
                else:
                    switch.setdefault(section, {})[name] = "off"
    stays = Message("remedy.mandatory_passes", passes=list(mandatory)) if mandatory else ""
    if not switch:
        return Remedy(stays)
    where = {
        "tensorflow": Message("remedy.fusion_tensorflow", file=FUSION),
        "mindspore-lite": Message("remedy.fusion_mindspore", file=FUSION),
    }.get(toolchain)
    advice = sentences(Message("remedy.no_fusion"), where, stays)
    flag = None if where else f"--fusion_switch_file={FUSION}"
    return Remedy(advice, flag, FUSION, _json({"Switch": switch}))


def switchable_passes(ops: Iterable[Op], more: Iterable[str] = ()) -> list[str]:
    """Of the passes that made these operators, and of `more`, those that can be turned off."""
    named = [name for op in ops for section in _passes(op) for name in section]
    return [name for name in dict.fromkeys([*named, *more]) if name not in _MANDATORY]


def _passes(op: Op) -> tuple[list[str], list[str]]:
    """Graph passes, then UB passes. An older graph has one name only, that of the UB pass."""
    named = op.attrs.get("pass_name") or []
    if isinstance(named, str):
        return [], [named]
    ub = op.attrs.get("pass_name_ub") or []
    ub = [ub] if isinstance(ub, str) else list(ub)
    return [name for name in named if name not in ub], ub


def _json(value: object) -> str:
    return json.dumps(value, indent=2) + "\n"
