"""What `opdiff run` did on a device to reach its answer."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

# The model as it is; with every tensor watched; with a few exposed; pieces of it side by side; and
# one piece alone.
Purpose = Literal["unchanged", "watched", "probed", "cuts", "smallest"]
AttemptOutcome = Literal["right", "wrong", "failed"]


@dataclass(frozen=True)
class Attempt:
    """One model that the device was given."""

    purpose: Purpose
    nodes: int
    exposed: int = 0  # tensors that were added to its outputs
    outcome: AttemptOutcome = "failed"  # of its results
    error: str | None = None  # why it failed


@dataclass(frozen=True)
class SmallestModel:
    """A piece of the model that is wrong on the device by itself."""

    path: str  # from the report's folder, as are the inputs
    inputs: Mapping[str, str]  # the file of each
    nodes: tuple[str, ...]


@dataclass(frozen=True)
class DeviceRun:
    device: str
    precision: str  # in which its outputs were judged
    builds: int
    runs: int
    attempts: tuple[Attempt, ...]  # in order
    seconds: float  # the device's own time for one unchanged run
    repeats: bool  # whether a second run gave the same bits
    watched: Literal["dumps", "outputs"] | None  # how; None if no watched run counted
    wrong_outputs: Mapping[str, str] = field(default_factory=dict)  # unchanged, and why
    samples: int = 1
    worst_sample: str = ""  # its file, which the rest of the report is about
    seeded_inputs: tuple[str, ...] = ()
    build_command: tuple[str, ...] = ()
    smallest: SmallestModel | None = None
