"""What the stand-in `atc` compiles, and the stand-in `acl` runs."""

import itertools
import json
import os
import re
import struct
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np

from opdiff.core.dtypes import BY_GE_NAME, BY_NAME
from opdiff.core.run import ModelFiles
from opdiff.emulation import foreign, fusion
from opdiff.emulation.emulator import Emulator
from opdiff.emulation.planting import Fault
from opdiff.formats import atc_json, model_def, om

_GRAPH, _KERNELS = 0, 3  # partitions


class Compiled(NamedTuple):
    flags: dict
    files: dict  # the model's, in hexadecimal, by suffix
    shapes: dict  # of each input: for each axis, its least and greatest size
    gears: list  # the sizes of the free axes, in each
    keep: list
    switches: dict  # "on" or "off", by pass
    aipp: str
    inputs: list = ()  # as pyACL describes them
    outputs: list = ()

    def model(self, folder):
        paths = [Path(folder, f"source{suffix}") for suffix in self.files]
        for path, content in zip(paths, self.files.values(), strict=True):
            path.write_bytes(bytes.fromhex(content))
        return foreign.load(ModelFiles(*map(str, paths)))

    def emulator(self, model, inputs):
        mode = self.flags.get("precision_mode") or self.flags.get("precision_mode_v2", "")
        is_origin = mode in ("origin", "must_keep_origin_dtype")
        precision = BY_NAME["bfloat16" if mode == "mixed_bfloat16" else "float16"]
        keep = model.by_name if is_origin else self.keep
        batches = [size for (size,) in self.gears] if "dynamic_batch_size" in self.flags else ()
        rules = [(shape, self._switched(rule)) for shape, rule in fusion._BASIC]
        more = [(shape, self._switched(rule)) for shape, rule in fusion._SPELLED_OUT]
        with mock.patch.multiple(fusion, _BASIC=rules, _SPELLED_OUT=more):
            return Emulator(model, inputs, precision, keep=keep, gears=batches)

    def _switched(self, rule):
        def is_on(name):
            return self.switches.get(name, self.switches.get("ALL", "on")) == "on"

        def fused(match, trace):
            kernel = rule(match, trace)
            return kernel if kernel and all(map(is_on, passes_of(kernel))) else None

        return fused

    def preprocessed(self, pixels):
        """Static AIPP, from RGB888_U8."""

        def setting(name, default):
            found = (re.search(rf"{name}_{n}\s*:\s*(\S+)", self.aipp) for n in range(3))
            return np.float32([each[1] if each else default for each in found])

        if re.search(r"rbuv_swap_switch\s*:\s*true", self.aipp):
            pixels = pixels[..., ::-1]
        values = (pixels - setting("mean_chn", 0)) * setting("var_reci_chn", 1)
        return np.ascontiguousarray(values.transpose(0, 3, 1, 2))


def passes_of(kernel):
    return [*kernel.passes, *filter(None, [kernel.ub_pass])]


def faults(emulator):
    faulty = os.environ.get("STAND_IN_FAULTY_PASS")
    steps = (x for x in emulator.device.steps if x.kernel and faulty in passes_of(x.kernel))
    return [Fault("scale", step.op.name, 0.25) for step in steps]


def write_om(path, compiled, graph, command):
    """A real container and graph. In place of kernels, it holds `compiled`."""
    described = json.loads(atc_json.encode(graph))
    model = om._MESSAGES["Model"](
        name=path.stem,
        graph=[{"name": x["name"], "op": map(_op, x["op"])} for x in described["graph"]],
        attr=[_entry({"key": "atc_cmdline", "value": {"s": model_def.escape(command)}})],
    )
    parts = {_GRAPH: model.SerializeToString(), _KERNELS: json.dumps(compiled).encode()}
    starts = itertools.accumulate(map(len, parts.values()), initial=0)
    rows = (
        struct.pack("<III", kind, at, len(parts[kind]))
        for kind, at in zip(parts, starts, strict=False)
    )
    body = b"".join([struct.pack("<I", len(parts)), *rows, *parts.values()])
    path.write_bytes(struct.pack("<4s72xI176x", b"IMOD", len(body)) + body)


def read_om(path):
    content = Path(path).read_bytes()
    *_, size = struct.unpack_from("<7I", content, 256)
    return Compiled(*json.loads(content[-size:]))


def _op(fields):
    for desc in (*fields.get("input_desc", ()), *fields.get("output_desc", ())):
        desc["attr"] = [*map(_entry, desc["attr"])]
        if "dtype" in desc:
            desc["dtype"] = BY_GE_NAME[desc["dtype"]].dump_number
    fields["attr"] = [*map(_entry, fields.get("attr", ()))]
    return om._MESSAGES["Op"](**fields).SerializeToString()


def _entry(entry):
    value = entry["value"]
    if "s" in value:
        value["s"] = model_def.unescape(value["s"]).encode()
    if "f" in value:
        value["f"] = float(value["f"])
    if listed := value.get("list"):
        del listed["val_type"]
        listed["s"] = [text.encode() for text in listed.get("s", ())]
    return om._MESSAGES["Entry"](**entry).SerializeToString()
