"""The two commands, `opdiff` and `msaccucmp`. They differ only in their exit codes."""

import atexit
import gc
import io
import os
import signal
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import NoReturn

from opdiff import __version__
from opdiff.cli.console import Exit, complain, use_language
from opdiff.cli.parser import LanguageFlag, Parser
from opdiff.cli.progress import dots
from opdiff.core.errors import OpdiffError, nearest
from opdiff.core.messages import Message
from opdiff.core.waiting import shown_by

_READER_LEFT = 141  # as a shell reports a broken pipe
_interrupts: list[int] = []

COMMANDS = {
    "run": "build and run a model on a device, and find the operator that makes it differ",
    "fix": "find build options or an equivalent graph that make a model right on a device",
    "compare": "find the operator that makes a run differ from its reference",
    "capture": "run a model on the CPU and save every tensor as the reference",
    "demo": "catch a planted fault in a small emulated network",
    "emulate": "predict where float16, bfloat16 or int8 will break a model",
    "inspect": "list the tensors of a dump, an array, a folder or a graph",
    "extract": "save one operator as a small reproducer",
    "report": "rebuild report.html from report.json",
    "convert": "turn dumps into npy, bin, pt or text files",
    "overflow": "decode overflow records and the operators behind them",
    "file_compare": "compare two single tensors",
    "dump-config": "write or check the device's dump configuration",
    "tfdbg": "write safe tfdbg commands, or name the files they made",
    "remove-inplace": "give each in-place Caffe layer a top of its own",
}


def main(argv: Sequence[str], prog: str = "opdiff", flags: Namespace | None = None) -> int:
    """Run one command line and return its exit code. It is parsed into `flags`, if given."""
    use_language()
    try:
        with _interruptible(), shown_by(dots):
            args = _parser(prog, argv).parse_args(argv, flags or Namespace())
            outcome: Exit = args.run(args)
    except KeyboardInterrupt:
        complain(Message("cli.interrupted", prog=prog))
        return 130
    except BrokenPipeError:
        raise
    except (OpdiffError, OSError) as error:
        complain(Message("cli.error", prog=prog, error=_explained(error)))
        return 2
    except MemoryError:
        complain(Message("cli.out_of_memory", prog=prog))
        return 2
    except Exception as error:
        if os.environ.get("OPDIFF_DEBUG"):
            raise
        # Python's own exit code for this, 1, would read as "diverges".
        complain(Message("cli.internal", prog=prog, name=type(error).__name__, error=error))
        return 2
    return outcome.vendor_code if prog == "msaccucmp" else outcome.code


def _explained(error: Exception) -> object:
    """The system's own words name a number, and not what to do."""
    if isinstance(error, OSError) and error.filename:
        return Message("files.refused", path=error.filename, cause=error.strerror)
    return error


@contextmanager
def _interruptible() -> Iterator[None]:
    """An import that Ctrl-C stops can fail with any error, and NumPy's blames the installation."""
    try:
        yield
    except Exception:
        if _interrupts:
            raise KeyboardInterrupt from None
        raise


def _interrupt(number: int, frame: object) -> NoReturn:
    _interrupts.append(number)
    raise KeyboardInterrupt


def _terminate(number: int, frame: object) -> None:
    if not _interrupts:  # `timeout` sends it twice, and the second would stop the cleaning up
        _interrupt(number, frame)


def _parser(prog: str, argv: Sequence[str]) -> Parser:
    parser = Parser(
        prog=prog,
        description="Find which operator makes a network's results differ from its reference.",
        epilog=f"example:\n  {prog} compare -m npu_dumps -g reference -f graph.json -out result",
    )
    parser.add_argument("--version", action="version", version=f"opdiff {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    chosen = {name: COMMANDS[name] for name in argv[:1] if name in COMMANDS}
    for name, summary in (chosen or COMMANDS).items():
        description = f"{summary[0].upper()}{summary[1:]}."
        command = commands.add_parser(name, help=summary, description=description)
        if chosen:
            module = import_module(f"opdiff.cli.commands.{name.replace('-', '_')}")
            module.configure(command)
            command.add_argument(
                "--lang", choices=("en", "zh"), action=LanguageFlag,
                help="the language of messages (default: the locale's)",
            )  # fmt: skip
            command.epilog = f"example:\n{module.EXAMPLE}"
            command.set_defaults(run=module.run)
    if not argv:
        parser.exit(2, parser.format_help())
    if argv[0] not in COMMANDS and not argv[0].startswith("-"):
        parser.error(Message("cli.no_command", name=argv[0]), nearest(argv[0], COMMANDS))
    return parser


def _run_process(prog: str) -> NoReturn:
    # A run builds many small objects and few cycles, so frequent collection only costs time.
    gc.set_threshold(10_000_000)
    # Once it has freed a block this large, glibc reuses smaller ones instead of mapping new pages.
    bytes(16 << 20)
    # We run our own threads. OpenBLAS's would spin beside them from the moment NumPy loads.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    _prepare_streams()
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # a shell may ignore it
        signal.signal(signal.SIGINT, _interrupt)
    # A device's process is in a session of its own, where it would live on and hold the chip.
    for number in (signal.SIGTERM, signal.SIGHUP) if sys.argv[1:2] in (["run"], ["fix"]) else ():
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, _terminate)
    flags = Namespace()
    try:
        code = main(sys.argv[1:], prog, flags)
    except BrokenPipeError:
        os._exit(_READER_LEFT)
    except SystemExit as stop:  # argparse's
        code = stop.code if isinstance(stop.code, int) else 2
    if code == 130:
        code = 128 + next(iter(_interrupts), signal.SIGINT)
        os._exit(_flushed(code, prog))  # without waiting for worker threads
    if getattr(flags, "plugins", None):
        sys.exit(_flushed(code, prog))  # which closes any file that they left open
    atexit._run_exitfuncs()
    os._exit(_flushed(code, prog))  # to free every object first takes a tenth of a small run


def _prepare_streams() -> None:
    """A closed stream gets the null device, or the next file opened would take its number."""
    for name in ("stdin", "stdout", "stderr"):
        if (stream := getattr(sys, name)) is None:
            setattr(sys, name, stream := open(os.devnull, "r+"))  # noqa: SIM115
        if name != "stdin" and isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def _flushed(code: int, prog: str) -> int:
    """The exit code once all is printed. Left to Python, a failure here would replace it."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError as error:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
            if stream is sys.stdout and isinstance(error, BrokenPipeError):
                code = code or _READER_LEFT
            elif stream is sys.stdout:
                complain(Message("files.no_stdout", prog=prog, cause=error.strerror))
                code = code or 2
    return code


def opdiff() -> NoReturn:
    _run_process("opdiff")


def msaccucmp() -> NoReturn:
    _run_process("msaccucmp")
