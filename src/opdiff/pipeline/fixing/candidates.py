"""A set of mends as plain data, and the model and the build options that it stands for."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from opdiff.core.messages import Message, sentences
from opdiff.devices.protocol import Arrays, BuildOptions
from opdiff.frameworks.onnx_cuts import save_model
from opdiff.pipeline.on_device.subject import Subject
from opdiff.remedies.equivalents.rewriting import (
    FOR_KERNELS,
    FOR_RANGES,
    Rewrite,
    equivalents,
    rewritten,
)
from opdiff.remedies.equivalents.specimen import Specimen

Part = Literal[
    "keep_float32", "keep_unquantised", "passes_off", "arguments", "rescaled", "rewritten"
]


class Mends(NamedTuple):
    """What is added to the user's own build. Nodes have the names of the user's model."""

    keep_float32: tuple[str, ...] = ()
    keep_unquantised: tuple[str, ...] = ()
    passes_off: tuple[str, ...] = ()
    arguments: tuple[str, ...] = ()
    rescaled: tuple[str, ...] = ()  # keys of equivalent graphs, for values out of range
    rewritten: tuple[str, ...] = ()  # and for wrong kernels

    def having(self, part: Part, items: Iterable[str]) -> Mends:
        return self._replace(**{str(part): tuple(dict.fromkeys(items))})

    def adding(self, part: Part, items: Iterable[str]) -> Mends:
        return self.having(part, (*getattr(self, part), *items))


class Workshop:
    def __init__(self, subject: Subject, build: BuildOptions, sample: Arrays, folder: Path) -> None:
        """Graphs are made to fit `sample`, and changed models are saved in `folder`."""
        self.original, self._build, self._folder = subject, build, folder
        self.fit(sample)
        self._graphs: dict[str, Rewrite] = {}
        self._last = (tuple[str, ...](), subject)

    def fit(self, sample: Arrays) -> None:
        self.sample, self._specimen = sample, Specimen(self.original.model, sample.get)

    def graphs_for(self, node: str, part: Part, beside: Mends) -> Iterator[str]:
        """The keys of a node's equivalent graphs that leave those of `beside` alone."""
        taken = {name for each in self.graphs(beside) for name in each.replaced}
        if self.original.source.framework != "onnx" or node in taken:
            return
        table = FOR_RANGES if part == "rescaled" else FOR_KERNELS
        for rewrite in equivalents(self._specimen, node, table):
            if taken.isdisjoint(rewrite.replaced):
                self._graphs[key := rewrite.digest] = rewrite
                yield key

    def graphs(self, mends: Mends) -> list[Rewrite]:
        return [self._graphs[key] for key in (*mends.rescaled, *mends.rewritten)]

    def subject(self, mends: Mends) -> Subject:
        """The model with these graphs in place. Only the last one is kept."""
        original, keys = self.original, (*mends.rescaled, *mends.rewritten)
        if not keys:  # even so, no ready build fits other options
            return original._replace(source=original.source._replace(is_original=not any(mends)))
        if keys != self._last[0]:
            model = rewritten(original.model.whole(), self.graphs(mends))
            for earlier in self._folder.iterdir():
                earlier.unlink()
            path = self._folder / f"model{abs(hash(keys))}.onnx"
            model.path = str(path)
            save_model(copy.deepcopy(model.proto), path)
            source = original.source._replace(path=path, is_original=False)
            self._last = keys, original._replace(model=model, source=source)
        return self._last[1]

    def options(self, mends: Mends) -> BuildOptions:
        new = {x: each.nodes for each in self.graphs(mends) for x in each.replaced}

        def present(names: Sequence[str]) -> tuple[str, ...]:
            """In the model's order, and by the names that the changed model has."""
            listed = set(names)
            names = [node.name for node in self.original.model.nodes if node.name in listed]
            groups = ([x.name for x in new[name]] if name in new else [name] for name in names)
            return tuple(dict.fromkeys(name for group in groups for name in group))

        build = self._build
        return build._replace(
            keep_float32=present(build.keep_float32 + mends.keep_float32),
            keep_unquantised=present(build.keep_unquantised + mends.keep_unquantised),
            passes_off=tuple(dict.fromkeys(build.passes_off + mends.passes_off)),
            arguments=build.arguments + mends.arguments,
        )

    def originals(self, names: Iterable[str], mends: Mends) -> list[str]:
        """The user's nodes behind these nodes of the changed model."""
        behind = {x.name: each.replaced for each in self.graphs(mends) for x in each.nodes}
        found = dict.fromkeys(x for name in names for x in behind.get(name, [name]))
        return [name for name in found if name in self.original.model.by_name]

    def words(self, mends: Mends) -> list[str]:
        said: list[str] = []
        for part in ("keep_float32", "keep_unquantised", "passes_off", "arguments"):
            if names := getattr(mends, part):
                said.append(Message(f"fix.mend_{part}", count=len(names), names=names))
        return said + [each.words for each in self.graphs(mends)]

    def title(self, mends: Mends) -> str:
        return sentences(*self.words(mends)) or Message("fix.as_it_is")
