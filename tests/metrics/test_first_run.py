"""The first run compiles the kernels, and a terminal is told so."""

import subprocess
import sys

import pytest

from opdiff.cli.progress import dots
from opdiff.core.waiting import shown_by
from opdiff.metrics import native


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_terminal_gets_the_reason_and_dots(monkeypatch, capsys, is_terminal):
    start, slow = (
        subprocess.Popen,
        "import sys, time; time.sleep(0.1); print(*['00'] * int(sys.argv[1]))",
    )

    def compiler(command, **options):
        return start([sys.executable, "-c", slow, str(len(command) - 3)], **options)

    monkeypatch.setattr(subprocess, "Popen", compiler)
    monkeypatch.setattr(native, "_write", lambda name, code: None)
    monkeypatch.setattr(native, "_TICK", 0.01)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    with shown_by(dots):
        assert native._compiled.__wrapped__()["kernel-float32"] == b"\0"
    said = capsys.readouterr().err
    assert said.startswith("Compiling") and "...\n" in said if is_terminal else not said
