"""`--device ascend`: ATC compiles the model, and pyACL runs it."""

from opdiff.devices.ascend.device import Ascend

__all__ = ["Ascend"]
