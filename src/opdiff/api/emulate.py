"""`opdiff emulate`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from opdiff.core.arguments import check_choice, listed
from opdiff.core.dtypes import BY_NAME, Array
from opdiff.core.errors import OpdiffError
from opdiff.core.files import PathLike, output_folder, publish, vacated
from opdiff.core.layouts import Shape
from opdiff.core.messages import Message
from opdiff.core.quality import OutputQuality
from opdiff.core.run import ModelFiles
from opdiff.emulation.random_inputs import random_inputs
from opdiff.formats import amct
from opdiff.formats import keep_dtype as keep_file_format
from opdiff.formats.acl_config import MODES
from opdiff.frameworks.inputs import Given, gather
from opdiff.frameworks.samples import samples_of

if TYPE_CHECKING:
    from opdiff.emulation.planting import Planted
    from opdiff.emulation.skipping import Int8Prediction

PRECISIONS = ("float16", "bfloat16")
OVERFLOWS = ("saturate", "inf")
FUSIONS = ("all", "basic", "off")


@dataclass(frozen=True)
class Emulation:
    precision: str
    inputs: Mapping[str, Shape]
    random_inputs: tuple[str, ...]
    broken: Mapping[str, str]  # the outputs that diverge, and why
    out_of_range: Mapping[str, str]  # by node, whether or not it does harm
    keep: tuple[str, ...]  # confirmed to restore every output; empty if none is needed or found
    keep_file: Path | None
    runs: int
    dump_folder: Path | None
    planted: Sequence[Planted]
    kept: tuple[str, ...] = ()  # the nodes of the list that was given
    int8: Int8Prediction | None = None
    skip_file: Path | None = None
    sample: str = ""  # of a folder, the worst, which `keep` and the dumps are about
    outputs: tuple[OutputQuality, ...] = ()  # in `precision`, over all samples


def emulate(
    model: PathLike,
    out: PathLike = "opdiff-emulate",
    *,
    inputs: Given | None = None,
    shapes: Mapping[str, Shape] | None = None,
    precision: str = "float16",
    overflow: Literal["saturate", "inf"] = "saturate",
    fusion: Literal["all", "basic", "off"] = "basic",
    dump: Literal["all", "input", "output"] | None = None,
    layers: Sequence[str] | None = None,
    faults: Sequence[str] = (),
    int8: bool = False,
    seed: int = 0,
    keep_dtype: PathLike | None = None,
    subgraphs: int = 0,
    gears: Sequence[int] = (),
    weights: PathLike | None = None,
    output_kinds: Mapping[str, str] | None = None,
) -> Emulation:
    """Predict whether a model survives `precision`, and if not write keep_dtype.cfg.

    Inputs that are not given are random. With `dump`, `layers`, `faults` ("KIND" or "KIND:OP"),
    `int8`, `subgraphs` (how many) or `gears` (batch sizes), also write a device's dumps, its
    graph and the reference. Of these, only `int8` adds to the prediction: which layers cost the
    most, and which to skip. An input may be a folder of samples.
    `model` is one that `capture` takes, or the folder of a recorded TensorFlow step.
    `keep_dtype` is a list of your own, to be tried; a longer one is written if it is not enough.
    """
    from opdiff.diagnosis.outputs.kinds import checked_kinds
    from opdiff.diagnosis.outputs.of_samples import sampled_outputs
    from opdiff.emulation.emulator import Emulator
    from opdiff.emulation.foreign import ForeignModel, load
    from opdiff.emulation.planting import Fault
    from opdiff.emulation.prediction import nodes_by_type, predict
    from opdiff.emulation.quantisation import Calibration
    from opdiff.emulation.skipping import predict_int8
    from opdiff.pipeline.emulated import agrees

    check_choice("precision", precision, PRECISIONS)
    check_choice("overflow", overflow, OVERFLOWS)
    check_choice("fusion", fusion, FUSIONS)
    check_choice("dump", dump or "all", MODES)
    faults, layers = listed(faults), listed(layers or ())
    if seed < 0:
        raise OpdiffError(Message("emulate.seed", seed=seed))
    dumps = bool(dump or layers or faults or int8 or subgraphs or gears)
    if dumps and Path(out).resolve() == _folder_of(Path(model)):
        raise OpdiffError(Message("emulate.holds_model", out=out))
    loaded = load(ModelFiles(str(model), str(weights) if weights else None))
    if isinstance(loaded, ForeignModel):
        if int8:
            raise OpdiffError(Message("networks.int8_needs_onnx", path=model))
        inputs = inputs or loaded.network.recorded_inputs
    random = random_inputs(loaded.inputs, inputs or {}, shapes or {}, seed)
    samples, kinds = samples_of(inputs), checked_kinds(output_kinds, loaded.outputs)
    fed = [gather(loaded.inputs, {**random, **x.inputs}, shapes=shapes).arrays for x in samples]

    def compiled(feeds: Mapping[str, Array], int8: Calibration | bool = False) -> Emulator:
        dtype = BY_NAME[precision]
        return Emulator(
            loaded,
            feeds,
            dtype,
            overflow=overflow,
            fusion=fusion,
            int8=int8,
            subgraphs=subgraphs,
            gears=gears,
        )

    emulator, kept = compiled(fed[0]), list[str]()
    if keep_dtype:
        kept = keep_file_format.read(keep_dtype, nodes_by_type(emulator), loaded.by_name)
    worst, narrow = 0, None
    if fed[1:] or kinds:
        runs = [(x.keeping(kept).run().outputs, x.expected) for x in map(compiled, fed)]
        results, expected = zip(*runs, strict=True)
        narrow = sampled_outputs(loaded, results, expected, precision, kinds)
        worst = narrow.worst_sample
    quantised, calibration, skip_file = None, None, None
    if int8:
        quantised, calibration = predict_int8(loaded, fed, kinds)
        worst = worst if narrow and narrow.broken else quantised.worst_sample
        if quantised.skip:
            skip_file = publish(
                output_folder(out) / amct.CONFIG, amct.encode_config(quantised.skip)
            )
    feeds = fed[worst]
    emulator = (compiled(feeds) if worst else emulator).keeping(kept)
    planted = []
    if dumps:
        wanted = [Fault.parse(text, seed + index) for index, text in enumerate(faults)]
        device = compiled(feeds, calibration).keeping(kept) if calibration else emulator
        planted = device.write_run(out, wanted, dump or "all", layers or None).planted
    found = predict(emulator, partial(agrees, model=model, weights=weights, kinds=kinds), kinds)
    keep_file = None
    if found.keep:
        keep_file = output_folder(out) / keep_file_format.NAME
        if keep_dtype:
            vacated(keep_file)  # it may be the user's own list
        publish(keep_file, keep_file_format.encode((*kept, *found.keep)))
    return Emulation(
        precision,
        {name: array.shape for name, array in feeds.items()},
        tuple(random),
        (narrow.broken if narrow else {}) | found.broken,
        found.out_of_range,
        found.keep,
        keep_file,
        found.runs,
        Path(out) if dumps else None,
        planted,
        tuple(kept),
        quantised,
        skip_file,
        samples[worst].name,
        narrow.outputs if narrow else (),
    )


def _folder_of(model: Path) -> Path:
    return (model if model.is_dir() else model.parent).resolve()
