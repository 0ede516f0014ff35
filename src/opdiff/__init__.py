"""Find which operator makes a network's results on an NPU differ from its reference."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.3.0"

if TYPE_CHECKING:
    from opdiff import testing as testing
    from opdiff.api.check import check as check
    from opdiff.api.compare import compare as compare
    from opdiff.api.compare import compare_any as compare_any
    from opdiff.api.compare import compare_series as compare_series
    from opdiff.api.demo import demo as demo
    from opdiff.api.emulate import emulate as emulate
    from opdiff.api.extract import extract as extract
    from opdiff.api.file_compare import file_compare as file_compare
    from opdiff.api.fix import fix as fix
    from opdiff.api.mapping import map_tensors as map_tensors
    from opdiff.api.replay_step import replay_step as replay_step
    from opdiff.api.report import load_report as load_report
    from opdiff.api.report import rebuild_report as rebuild_report
    from opdiff.api.run import run as run
    from opdiff.api.single_op import compare_op as compare_op
    from opdiff.core.batch import Batch as Batch
    from opdiff.core.errors import OpdiffError as OpdiffError
    from opdiff.core.fix import Fix as Fix
    from opdiff.core.options import Options as Options
    from opdiff.core.result import Comparison as Comparison
    from opdiff.core.result import Finding as Finding
    from opdiff.core.result import TensorResult as TensorResult
    from opdiff.core.series import Series as Series
    from opdiff.core.stats import Stats as Stats
    from opdiff.tools.capture import capture as capture
    from opdiff.tools.convert import convert as convert
    from opdiff.tools.dump_config import check_dump_config as check_dump_config
    from opdiff.tools.dump_config import dump_config as dump_config
    from opdiff.tools.inspect import inspect as inspect
    from opdiff.tools.load import load as load
    from opdiff.tools.overflow import overflow as overflow
    from opdiff.tools.record import record as record
    from opdiff.tools.remove_inplace import remove_inplace as remove_inplace
    from opdiff.tools.tfdbg import tfdbg_commands as tfdbg_commands
    from opdiff.tools.tfdbg import tfdbg_rename as tfdbg_rename

# Imported on first use, so that a command pays only for what it runs.
_HOMES = {
    "Batch": "core.batch",
    "Comparison": "core.result",
    "Finding": "core.result",
    "Fix": "core.fix",
    "OpdiffError": "core.errors",
    "Options": "core.options",
    "Series": "core.series",
    "Stats": "core.stats",
    "TensorResult": "core.result",
    "capture": "tools.capture",
    "check": "api.check",
    "check_dump_config": "tools.dump_config",
    "compare": "api.compare",
    "compare_any": "api.compare",
    "compare_op": "api.single_op",
    "compare_series": "api.compare",
    "convert": "tools.convert",
    "demo": "api.demo",
    "dump_config": "tools.dump_config",
    "emulate": "api.emulate",
    "extract": "api.extract",
    "file_compare": "api.file_compare",
    "fix": "api.fix",
    "inspect": "tools.inspect",
    "load": "tools.load",
    "load_report": "api.report",
    "map_tensors": "api.mapping",
    "overflow": "tools.overflow",
    "rebuild_report": "api.report",
    "record": "tools.record",
    "remove_inplace": "tools.remove_inplace",
    "replay_step": "api.replay_step",
    "run": "api.run",
    "tfdbg_commands": "tools.tfdbg",
    "tfdbg_rename": "tools.tfdbg",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name == "testing":
        return import_module("opdiff.testing")
    if name not in _HOMES:
        raise AttributeError(f"module 'opdiff' has no attribute {name!r}")
    return getattr(import_module(f"opdiff.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
