import os
from types import SimpleNamespace

import pytest
from hypothesis import settings

from opdiff.cli.main import main
from tests.support import VENDOR, vendor

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # tests import onnxruntime themselves
for name in ("LC_ALL", "LC_MESSAGES", "LANG"):  # tests read English messages
    if os.environ.get(name, "").startswith("zh"):
        os.environ[name] = "C.UTF-8"
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_sessionstart(session):
    # Its first call installs it, which parallel workers must not do at once.
    if VENDOR.exists() and not hasattr(session.config, "workerinput"):
        vendor("-h")


@pytest.fixture
def cli(capsys, monkeypatch):
    """Run a command line in this process: `cli("compare", ...)` has `code`, `out` and `err`."""
    monkeypatch.setenv("OPDIFF_DEBUG", "1")

    def run(*args, prog="opdiff"):
        try:
            code = main([str(arg) for arg in args], prog)
        except SystemExit as stop:
            code = stop.code
        out, err = capsys.readouterr()
        return SimpleNamespace(code=code, out=out, err=err)

    return run
