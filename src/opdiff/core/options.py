"""What can be asked of a comparison. An option is one line in each of the two classes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypedDict

from opdiff.core.files import PathLike

if TYPE_CHECKING:  # flags are parsed before NumPy is imported
    from opdiff.core.graph import Graph

TOOLCHAINS = ("atc", "tensorflow", "mindspore-lite", "hi3403")


class Options(NamedTuple):
    graph: PathLike | Graph | None = None  # -f
    quant_rules: PathLike | None = None  # -q
    quant_record: PathLike | None = None  # AMCT's record of scales
    output_kinds: Mapping[str, str] | None = None  # --output-kind
    reference_graph: PathLike | None = None  # -cf
    model: Any = None  # a path or a torch.nn.Module; by default, what the reference came from
    plugins: PathLike | None = None  # -c
    rename: Sequence[str] = ()  # PATTERN=REPLACEMENT, from the actual names to the reference's
    name_map: PathLike | None = None  # msprobe's mapping file: -cm, -dm or -lm
    precision: str | None = None
    tolerance: float | None = None
    min_coverage: float = 0.8
    select: Sequence[int] | None = None  # -s: operator ids
    id_range: tuple[int | None, int | None, int | None] | None = None  # -r: start, end, step
    max_elements: int = 0  # -max
    merge_slices: bool = True  # False is -ffts
    metrics: Sequence[str | int] = ("all",)  # -alg
    metric_options: Mapping[str, Mapping[str, str]] | None = None  # -a
    columns: Literal["current", "legacy"] = "current"
    overflow_column: bool = False
    advisor: bool = False
    junit: PathLike | None = None
    save_suspects: bool = False  # -p 1, for HDF5 files
    use_model: bool = True  # False is --no-model
    weights: PathLike | None = None  # of a Caffe `model`
    toolchain: str | None = None  # whose words the remedies use: one of TOOLCHAINS
    step: Callable[[Any], object] | None = None  # runs one step of a PyTorch `model`


class Keywords(TypedDict, total=False):
    """The options as a verb takes them. `graph` is a parameter of its own."""

    quant_rules: PathLike | None
    quant_record: PathLike | None
    output_kinds: Mapping[str, str] | None
    reference_graph: PathLike | None
    model: Any
    plugins: PathLike | None
    rename: Sequence[str]
    name_map: PathLike | None
    precision: str | None
    tolerance: float | None
    min_coverage: float
    select: Sequence[int] | None
    id_range: tuple[int | None, int | None, int | None] | None
    max_elements: int
    merge_slices: bool
    metrics: Sequence[str | int]
    metric_options: Mapping[str, Mapping[str, str]] | None
    columns: Literal["current", "legacy"]
    overflow_column: bool
    advisor: bool
    save_suspects: bool
    junit: PathLike | None
    use_model: bool
    toolchain: str | None
    weights: PathLike | None
    step: Callable[[Any], object] | None
