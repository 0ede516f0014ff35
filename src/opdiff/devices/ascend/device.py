"""The device and its builds. All that calls pyACL is in `pyacl`, which runs in a child."""

from __future__ import annotations

import json
import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from opdiff.core.errors import OpdiffError
from opdiff.core.files import output_folder, read_text
from opdiff.core.graph import Graph
from opdiff.core.messages import Message
from opdiff.devices.ascend import fitting, toolkit
from opdiff.devices.ascend import flags as atc
from opdiff.devices.children import DeviceFailed, Host, run_command
from opdiff.devices.exchange import load_arrays, save_arrays
from opdiff.devices.protocol import (
    TIME_LIMIT,
    Arrays,
    BuildOptions,
    BuildRecipe,
    Built,
    Device,
    DeviceDumps,
    Ran,
    Source,
)
from opdiff.formats import acl_config, names, om
from opdiff.formats.graphs import read_graph
from opdiff.formats.runs import find_runs
from opdiff.remedies.toolchains import switchable_passes

_FUSION_RESULT = "fusion_result.json"
_TOOK_EFFECT = re.compile(r'"(\w+)"\s*:\s*\{[^{}]*"effect_times"\s*:\s*"?[1-9]')


class Ascend(Device):
    frameworks = tuple(atc.FRAMEWORKS)
    precisions = tuple(atc.PRECISIONS)
    supports = frozenset({"keep_float32", "passes_off", "arguments"})
    toolchain = "atc"

    def __init__(
        self,
        number: str = "",
        limit: float = TIME_LIMIT,
        om: Path | None = None,
        soc: str | None = None,
        pixels: Sequence[Path] = (),
    ) -> None:
        """`om` is the user's own build. `pixels` are what its AIPP inputs take, in their order."""
        if not re.fullmatch(r"[0-9]{0,4}", number):
            raise OpdiffError(Message("ascend.bad_number", number=number))
        if missing := [path for path in (om, *pixels) if path and not Path(path).is_file()]:
            raise OpdiffError(Message("formats.not_a_file", path=missing[0]))
        toolkit.check_acl()
        if om:
            _check_compiled(om)
        self.name, self._number = f"ascend:{number}" if number else "ascend", int(number or 0)
        self._limit, self._om, self._soc = limit, om and Path(om).absolute(), soc
        self.pictures = fitting.Pictures([Path(path).absolute() for path in pixels])
        self._host = Host(self.name, "opdiff.devices.ascend.pyacl", limit)
        self._original: Source | None = None
        self._is_open = False

    def recipe(self, source: Source, options: BuildOptions) -> BuildRecipe:
        flags, files = self._flags(source, options)
        return BuildRecipe(("atc", *atc.spelled(flags)), files)

    def build(self, source: Source, options: BuildOptions, folder: Path) -> Built:
        is_unchanged = options._replace(arguments=()) == BuildOptions()
        if self._original is None:  # then the options are the user's, and no mend
            if self._om and not is_unchanged:
                raise OpdiffError(Message("ascend.already_compiled", path=self._om))
            if options.precision and atc.given_flags(options.arguments).keys() & atc.MODES:
                raise OpdiffError(Message("ascend.two_precisions"))
            self._original = source
        if self._om and source.is_original and is_unchanged:
            return _AscendBuild(self, source, self._om, folder)
        program = toolkit.find_atc()
        flags, files = self._flags(source, options)
        with toolkit.plain_folder(folder) as stage:  # ATC leaves files in its current folder
            for name in atc.READ_FILES:
                path = Path(flags.get(name, ""))
                if path.is_absolute() and path.is_file() and not toolkit.is_plain(path):
                    flags[name] = str(shutil.copy(path, stage / f"{name}{path.suffix}"))
            for name, content in files.items():
                (stage / name).write_bytes(content)
            run_command("atc", [program, *atc.spelled(flags)], self._limit, cwd=stage)
            # A model of dynamic shapes has the system and the processor in its name.
            if not (made := next(stage.glob(f"{atc.STEM}*.om"), None)):
                raise DeviceFailed(Message("device.status", device="atc", status=0))
            for path in (made, *stage.glob(_FUSION_RESULT)):
                shutil.move(path, folder / path.name)
        return _AscendBuild(self, source, (folder / made.name).absolute(), folder)

    def close(self) -> None:
        if self._is_open:
            with suppress(DeviceFailed):  # the results are in, and the child ends either way
                self._host.call("release")
        self._is_open = False
        self._host.close()

    def call(self, function: str, **arguments: Any) -> Any:
        """A function of `pyacl`."""
        self._is_open = False
        try:
            result = self._host.call(function, number=self._number, **arguments)
        except DeviceFailed:
            self._host.close()  # after an error, a chip's context may fail every later call
            raise
        self._is_open = True
        return result

    def _flags(self, source: Source, options: BuildOptions) -> tuple[atc.Flags, dict[str, bytes]]:
        flags = atc.recorded_flags(om.command_of(str(self._om))) if self._om else {}
        flags |= atc.given_flags(options.arguments)
        flags["soc_version"] = self._soc or flags.get("soc_version") or self._chip
        return atc.completed(atc.for_copy(flags, source, self._original or source), source, options)

    @cached_property
    def _chip(self) -> str:
        return self.call("chip")


class _AscendBuild(Built):
    def __init__(self, device: Ascend, source: Source, path: Path, folder: Path) -> None:
        self._device, self._source, self._path, self._folder = device, source, path, folder

    def run(self, inputs: Arrays, config: Path | None = None) -> Ran:
        arrays, path = self._folder.absolute() / "arrays.npz", self._path
        takes, gives = self._sockets
        places = fitting.places(self._source.outputs, gives, path)
        ordered = {name: np.asarray(inputs[name]) for name in self._source.shapes[0]}
        contents, shapes = fitting.fed(ordered, takes, self._device.pictures, path)
        save_arrays(arrays, contents)
        seconds = self._device.call(
            "execute", path=path, arrays=arrays, shapes=shapes, config=config
        )
        results = load_arrays(arrays)
        return Ran({name: results[str(each.number)] for name, each in places.items()}, seconds)

    def dump(self, inputs: Arrays, folder: Path) -> DeviceDumps:
        graph = self._graph
        models = dict.fromkeys([self._path.stem, graph.name, *graph.graph_names])
        with toolkit.plain_folder(folder) as stage:
            config = json.loads(acl_config.acl_json(graph.name, None, str(stage)))
            config["dump"]["dump_list"] = [{"model_name": name} for name in models if name]
            (stage / "acl.json").write_text(json.dumps(config, ensure_ascii=False), "utf-8")
            outputs = self.run(inputs, stage / "acl.json").outputs
            if not (parts := find_runs(stage)):
                raise DeviceFailed(Message("ascend.no_dumps", path=self._path))
            _merge(parts, dumps := output_folder(folder / "dumps"))
        is_temporary = self._path.parent == self._folder.absolute()
        kept = Path(shutil.copy(self._path, folder)) if is_temporary else self._path
        return DeviceDumps(outputs, dumps, kept)

    def passes(self) -> Sequence[str]:
        """The graph names only the passes whose operators are still in it."""
        result = self._folder / _FUSION_RESULT
        logged = _TOOK_EFFECT.findall(read_text(result)) if result.exists() else []
        return switchable_passes(self._graph.ops.values(), logged)

    @cached_property
    def _sockets(self) -> list[list[fitting.Socket]]:
        sides = self._device.call("describe", path=self._path)
        return [[fitting.Socket(*each) for each in side] for side in sides]

    @cached_property
    def _graph(self) -> Graph:
        return read_graph(self._path)


def _check_compiled(path: Path) -> None:
    """Before the chip is given it, as pyACL would only answer with a number."""
    with open(path, "rb") as file:
        if file.read(4) not in (b"IMOD", b"PICO"):
            raise OpdiffError(Message("ascend.not_compiled", path=path))
    read_graph(path)


def _merge(parts: Sequence[Path], folder: Path) -> None:
    """Each static part of a dynamic model is dumped into a folder of its own."""
    for part in parts:
        for short, name in names.read_mapping(str(part)).items():
            names.list_in_mapping(folder, short, name)
        for path in part.iterdir():
            if path.is_file() and path.name != names.MAPPING:
                shutil.move(path, folder / path.name)
