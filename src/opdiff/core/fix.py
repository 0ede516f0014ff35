"""What `opdiff fix` tried on a device, and what it hands back."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from opdiff.core.device_run import AttemptOutcome


@dataclass(frozen=True)
class BuildTried:
    """One build of the whole model."""

    mend: str  # in words
    outcome: AttemptOutcome
    error: float | None  # of the worst output, up to 1; None if the build or the run failed
    failure: str | None = None  # what the device said
    is_recalled: bool = False  # from an earlier search that was interrupted


@dataclass(frozen=True)
class Fix:
    """The fields from `error_after` on are set only if the device gave right outputs."""

    is_confirmed: bool  # the outputs are right on the device, also for new inputs
    summary: str
    diagnosis: str  # the summary of the model as it was
    error_before: float  # of the worst output, up to 1
    seconds_before: float  # the device's own time for one run
    builds: int  # with those that diagnosed, and without those that were recalled
    runs: int
    tried: tuple[BuildTried, ...]  # in order
    error_after: float | None = None  # over the given inputs and the new ones
    seconds_after: float | None = None
    new_samples: int = 0  # that the search did not use
    mends: tuple[str, ...] = ()  # in words
    keep_float32: tuple[str, ...] = ()  # these three include what the user gave
    keep_unquantised: tuple[str, ...] = ()
    passes_off: tuple[str, ...] = ()
    replaced: tuple[str, ...] = ()  # the nodes that equivalent graphs stand for
    added_nodes: int = 0
    model: str | None = None  # fixed.onnx, if the graph changed
    command: tuple[str, ...] = ()  # builds it, when run in the output folder
    files: Mapping[str, str] = field(default_factory=dict)  # the path of each, by its name
    notes: tuple[str, ...] = ()
