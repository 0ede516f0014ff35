"""The manual's commands run, its links lead somewhere, and it keeps up with the product."""

import dataclasses
import inspect
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import opdiff
from opdiff.cli.main import COMMANDS
from opdiff.core import quality, result, series, stats
from opdiff.formats.names import reference_name
from opdiff.formats.tfdbg_listing import read_listing
from opdiff.remedies.advice import CAUSES
from tests.capture.boards import TINY, board_run
from tests.support import DATA, ROOT, extra, needs_shared

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*/*.md")])
CHINESE = [page for page in PAGES if page.name.endswith(".zh.md")]
ENGLISH = [page for page in PAGES if page not in CHINESE]
FENCED = re.compile(r"^```.*?^```", re.DOTALL | re.MULTILINE)


def text(name):
    return next(ROOT.glob(f"docs/*/{name}.md")).read_text("utf-8")


def prose(page):
    return FENCED.sub("", page.read_text("utf-8"))


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def blocks(page, fence):
    return re.findall(rf"^```{fence}\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def run(command, folder):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"PATH": path}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("page", [x for x in ENGLISH if blocks(x, "sh")], ids=lambda x: x.name)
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
    for_a_board = r"(?!emulate|compare -m trial)\S+"  # test_walk_throughs.py runs the trial
    assert run_transcript("docs/guides/caffe-hi3403.md", tmp_path, for_a_board) == 4


@needs_shared
def test_the_tfdbg_commands_run(tmp_path):
    shutil.copy(DATA / "tfdbg/tf1.15.0-monitored/gpu_dump", tmp_path / "listing")
    row = next(x for x in read_listing(tmp_path / "listing").tensors if x.type == "Relu")
    size = int(row.size) - 2 * len(row.port.op) - 170  # the listing counts an event's header too
    np.save(tmp_path / reference_name(*row.port, 1_700_000_000_000_000), np.zeros(size, np.uint8))
    assert run_transcript("docs/reference/capture.md", tmp_path, "tfdbg") == 3


def test_the_pytorch_walk_through_finds_its_wrong_epsilon(cli, tmp_path, monkeypatch):
    extra("torch")
    monkeypatch.chdir(tmp_path)
    page, made = ROOT / "docs/guides/pytorch.md", {}
    exec("import torch\ntorch.manual_seed(0)\n" + "".join(blocks(page, "python")), made)
    assert [culprit.op for culprit in made["result"].culprits] == ["model.1.forward.0"]
    assert made["run"].result.verdict == "agree"
    done = cli(*blocks(page, "console")[0].split()[2:])
    assert (done.code, "1. model.1.forward.0" in done.out) == (1, True), done.out


def test_the_walk_through_for_a_port_finds_its_wrong_activation(tmp_path, monkeypatch):
    extra("torch")
    monkeypatch.chdir(tmp_path)
    page, made = ROOT / "docs/guides/ports.md", {}
    exec("import torch\ntorch.manual_seed(0)\n" + "".join(blocks(page, "python")), made)
    assert [x.op for x in made["result"].culprits] == ["model.fc2.forward.0.input0"]
    assert made["mended"].verdict == "agree"


def test_the_api_pages_examples_run(tmp_path):
    assert run(["opdiff", "demo"], tmp_path).returncode == 0
    done = run(
        [sys.executable, "-c", "".join(blocks(ROOT / "docs/reference/api.md", "python"))], tmp_path
    )
    assert done.returncode == 0, done.stderr
    assert "conv2relu2 tail" in done.stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), (path, anchor)


def test_the_readme_links_to_every_page():
    readme = prose(ROOT / "README.md")
    paths = [x.relative_to(ROOT).as_posix() for x in ENGLISH if x.parent != ROOT]
    assert [path for path in paths if f"({path})" not in readme] == []


def test_the_pages_that_the_source_names_exist():
    sources = [*ROOT.glob("src/**/*.py"), *ROOT.glob("src/**/*.json")]
    named = {x for f in sources for x in re.findall(r"docs/[\w/.-]+\.md", f.read_text("utf-8"))}
    assert named
    assert [path for path in named if not (ROOT / path).exists()] == []


def outline(page):
    """What a translation shares with its original: all but the words."""
    words = prose(page)
    return {
        "blocks": FENCED.findall(page.read_text("utf-8")),
        "headings, rows and items": re.findall(r"^(?:#+ |\||- )", words, re.MULTILINE),
        "inline code": {" ".join(x.split()) for x in re.findall(r"`([^`]+)`", words)},
    }


@pytest.mark.parametrize("chinese", CHINESE, ids=lambda page: page.name)
def test_a_chinese_page_is_in_step_with_the_english_one_whose_commands_are_run(chinese):
    english = chinese.with_name(chinese.name.replace(".zh", ""))
    assert f"[中文]({chinese.name})" in prose(english)
    assert f"[English]({english.name})" in prose(chinese)
    ours, theirs = outline(chinese), outline(english)
    assert theirs.pop("inline code") - ours.pop("inline code") == set()
    assert ours == theirs


def test_the_first_pages_and_the_walk_throughs_exist_in_chinese():
    first_screen = prose(ROOT / "README.md").partition("## ")[0]
    wanted = [*re.findall(r"\((docs/\S+)\.md\)", first_screen), "docs/start/guide"]
    assert [name for name in wanted if ROOT / f"{name}.zh.md" not in CHINESE] == []


@pytest.mark.parametrize("verb", [name for name in opdiff.__all__ if name.islower()])
def test_the_api_page_has_every_verb_and_keyword(verb):
    row = re.search(rf"^\| `{verb}\((.*?)\)`.*", text("api"), re.MULTILINE)
    parameters = inspect.signature(getattr(opdiff, verb)).parameters.values()
    assert row[1].split(", ") == [x.name for x in parameters if x.kind is x.POSITIONAL_OR_KEYWORD]
    keywords = [x.name for x in parameters if x.kind is x.KEYWORD_ONLY]
    assert [name for name in keywords if f"`{name}`" not in text("api")] == []


def test_the_reference_has_every_option_cause_and_key_of_a_report():
    kinds = [
        kind
        for module in (result, series, quality)
        for kind in vars(module).values()
        if dataclasses.is_dataclass(kind) and kind.__module__ == module.__name__
    ]
    keys = {field.name for kind in (*kinds, stats.Stats) for field in dataclasses.fields(kind)}
    names = {*opdiff.Options._fields, *keys} - {"files"}  # which report.json does not hold
    assert {x for x in names if f"`{x}`" not in text("api") + text("verdicts")} == set()
    assert [cause for cause in CAUSES if f"`{cause}`" not in text("diagnosis")] == []


def test_the_modules_that_the_architecture_names_exist():
    source = ROOT / "src/opdiff"
    paths = re.findall(r"`(\w+/[\w/.]*)`", text("architecture"))
    rows = re.findall(r"^\| (`.*?) \|", text("architecture"), re.MULTILINE)
    bare = [name for row in rows for name in re.findall(r"`(\w+)`", row)]
    known = [x.as_posix().removesuffix(".py") for x in source.rglob("*")]
    for name in (*paths, *bare):
        ending = "/" + name.removesuffix(".py").rstrip("/")
        assert (ROOT / name).exists() or any(x.endswith(ending) for x in known), name


@pytest.mark.parametrize("command", COMMANDS)
def test_every_help_has_an_example(cli, command):
    done = cli(command, "--help")
    assert done.code == 0
    assert f"opdiff {command}" in done.out.partition("example:")[2]


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_every_help_follows_the_locale(cli, monkeypatch, command):
    monkeypatch.setenv("LC_ALL", "zh_CN.UTF-8")
    monkeypatch.setenv("COLUMNS", "1000")
    done = cli(*command.split(), "--help")
    described = re.findall(r"^ +\S.*?  +(\S.*)$", done.out.partition("示例")[0], re.MULTILINE)
    in_english = [x for x in described if x.isascii() and re.search(r"[a-z]+ [a-z]+", x)]
    assert done.code == 0 and done.out.startswith("用法") and described and in_english == []
