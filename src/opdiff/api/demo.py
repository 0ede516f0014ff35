"""`opdiff demo`."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from opdiff.api.fix import fix
from opdiff.api.run import run
from opdiff.core.files import PathLike

if TYPE_CHECKING:
    from opdiff.core.fix import Fix
    from opdiff.core.result import Comparison
    from opdiff.emulation.planting import Planted


@dataclass(frozen=True)
class Demo:
    folder: Path
    planted: Planted | None
    result: Comparison
    fix: Fix | None = None  # of the planted fault

    @property
    def is_right(self) -> bool:
        """Whether the comparison blamed the planted operator first or, with none, agreed."""
        if self.planted is None:
            return self.result.verdict == "agree"
        return any(culprit.op == self.planted.op for culprit in self.result.culprits[:1])


def demo(out: PathLike = "opdiff-demo", *, healthy: bool = False) -> Demo:
    """Run a small network on an emulated device with one planted fault, then find and mend it."""
    from opdiff.devices.demo_device import DemoDevice
    from opdiff.emulation import demo_network
    from opdiff.emulation.emulator import Emulator
    from opdiff.emulation.planting import Fault
    from opdiff.formats.npy_writing import publish_array
    from opdiff.frameworks.onnx_saving import publish_model

    folder, picture = Path(out), demo_network.picture()
    emulator = Emulator(demo_network.network(), {demo_network.INPUT: picture})
    faults = [] if healthy else [Fault("tail", "conv2", 0.1, "zero")]
    # The manual's examples of the other commands read these files.
    planted = emulator.write_run(folder, faults).planted
    publish_array(folder / "input.npy", picture)
    publish_model(demo_network.tiny_epsilon().proto, folder / "tiny_epsilon.onnx")
    device = DemoDevice(emulator.model, faults)
    model, inputs = folder / "model.onnx", {"": picture}
    result = run(model, folder / "result", inputs=inputs, device=device)
    mended = fix(model, folder / "mended", inputs=inputs, device=device) if planted else None
    return Demo(folder, next(iter(planted), None), result, mended)
