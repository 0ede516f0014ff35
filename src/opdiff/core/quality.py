"""A model's results as users measure them, and what each quantised layer costs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, get_args

from opdiff.core.messages import Message, sentences

OutputKind = Literal["scores", "class_map", "boxes", "embedding", "values"]
OUTPUT_KINDS: tuple[OutputKind, ...] = get_args(OutputKind)


@dataclass(frozen=True)
class OutputQuality:
    name: str
    kind: OutputKind
    count: int  # of rows of scores, pixels, the reference's boxes, or embeddings
    changed: int = 0  # best classes and pixels that changed, or boxes that were lost
    outside_top5: int = 0  # rows whose best class in the reference is not among the device's five
    extra: int = 0  # boxes that only the device found
    cosine: float | None = None  # the least, of embeddings
    worst_sample: int = 0  # along the batch, or among the inferences
    worst: float = 0.0  # that sample's share of changes, plus its relative error up to 1

    @property
    def words(self) -> str:
        name, count, kept = self.name, self.count, self.count - self.changed
        if self.kind == "scores":
            top1, top5 = (x / max(count, 1) for x in (kept, count - self.outside_top5))
            said = Message("quality.scores", name=name, count=count, top1=top1, top5=top5)
        elif self.kind == "class_map":
            said = Message("quality.class_map", name=name, changed=self.changed, count=count)
        elif self.kind == "boxes":
            said = Message(
                "quality.boxes", name=name, kept=kept, lost=self.changed, extra=self.extra
            )
        else:
            said = Message("quality.embedding", name=name, cosine=self.cosine or 0.0, count=count)
        worst = Message("quality.worst", index=self.worst_sample) if self.worst_sample else ""
        return sentences(said, worst)


def combined(inferences: Sequence[OutputQuality], numbers: Sequence[int]) -> OutputQuality:
    """One output over several inferences, each with its number."""
    number, worst = max(zip(numbers, inferences, strict=True), key=lambda each: each[1].worst)
    return replace(
        worst,
        count=sum(each.count for each in inferences),
        changed=sum(each.changed for each in inferences),
        outside_top5=sum(each.outside_top5 for each in inferences),
        extra=sum(each.extra for each in inferences),
        cosine=min((x.cosine for x in inferences if x.cosine is not None), default=None),
        worst_sample=number if inferences[1:] else worst.worst_sample,
    )


@dataclass(frozen=True)
class LayerLoss:
    """Relative errors that quantising brings, with every kernel sound."""

    op: str
    own: float  # what this layer adds to its result
    accumulated: float  # in its result, with all the layers before it
    effect: float | None  # of its own loss alone, on the outputs; None if that was not traced
    clipping: float = 0.0  # the part of `own` that comes from values beyond the codes' range

    @property
    def cost(self) -> float:
        return self.own if self.effect is None else self.effect

    @property
    def words(self) -> str:
        own, total = self.own, self.accumulated
        said = Message("quality.loss", op=self.op, own=own, accumulated=total)
        effect = "" if self.effect is None else Message("quality.effect", effect=self.effect)
        return sentences(said, effect)
