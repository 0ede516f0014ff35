"""The manual's commands run, its links lead somewhere, and every command has an example."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from opdiff.cli.main import COMMANDS
from opdiff.formats.names import reference_name
from opdiff.formats.tfdbg_listing import read_listing
from tests.capture.boards import TINY, board_run
from tests.support import DATA, ROOT, extra, needs_shared

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*/*.md")])


def blocks(page, fence):
    return re.findall(rf"^```{fence}\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def run(command, folder):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"PATH": path}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("page", [x for x in PAGES if blocks(x, "sh")], ids=lambda page: page.name)
def test_a_pages_commands_run_in_order(page, tmp_path):
    for command in "".join(blocks(page, "sh")).replace("\\\n", "").splitlines():
        stated = re.search(r"# exits (\d)", command)
        done = run(["bash", "-c", command], tmp_path)
        assert done.returncode == (int(stated[1]) if stated else 0), (command, done)


def run_transcript(page, folder, commands):
    """The `console` blocks need the user's own files, which the caller has put in `folder`."""
    lines = re.findall(
        rf"^\$ (opdiff (?:{commands}) .*)", "".join(blocks(ROOT / page, "console")), re.M
    )
    for line in lines:
        done = run(["bash", "-c", line.replace("/mnt/", "./")], folder)
        assert done.returncode == 0, (line, done)
    return len(lines)


@needs_shared
def test_the_caffe_walk_through_runs(tmp_path):
    extra("cv2")
    board_run(tmp_path)
    names = {"tiny.prototxt": "deploy.prototxt", "tiny.caffemodel": "net.caffemodel"}
    for name in (*names, "input.npy"):
        shutil.copy(TINY / name, tmp_path / names.get(name, name))
    assert run_transcript("docs/guides/caffe-hi3403.md", tmp_path, r"\S+") == 4


@needs_shared
def test_the_tfdbg_commands_run(tmp_path):
    shutil.copy(DATA / "tfdbg/tf1.15.0-monitored/gpu_dump", tmp_path / "listing")
    row = next(x for x in read_listing(tmp_path / "listing").tensors if x.type == "Relu")
    size = int(row.size) - 2 * len(row.port.op) - 170  # the listing counts an event's header too
    np.save(tmp_path / reference_name(*row.port, 1_700_000_000_000_000), np.zeros(size, np.uint8))
    assert run_transcript("docs/reference/capture.md", tmp_path, "tfdbg") == 3


def test_the_api_pages_examples_run(tmp_path):
    assert run(["opdiff", "demo"], tmp_path).returncode == 0
    done = run([sys.executable, "-c", "".join(blocks(ROOT / "docs/reference/api.md", "python"))], tmp_path)
    assert done.returncode == 0, done.stderr
    assert "conv2relu2 tail" in done.stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("command", COMMANDS)
def test_every_help_has_an_example(cli, command):
    done = cli(command, "--help")
    assert done.code == 0
    assert f"opdiff {command}" in done.out.partition("example:")[2]
