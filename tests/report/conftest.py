import os
import shutil
from pathlib import Path

import pytest

from opdiff.report import html_file
from tests.report.results import TAIL, compared, emulator
from tests.support import extra

QUIET = (
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
)


@pytest.fixture(scope="session")
def faulty_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faulty")
    emulator().write_run(folder, [TAIL])
    return folder


@pytest.fixture(scope="session")
def faulty(faulty_run):
    return compared(faulty_run, model=faulty_run / "model.onnx")


@pytest.fixture(scope="session")
def healthy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("healthy")
    emulator().write_run(folder)
    return compared(folder)


@pytest.fixture(scope="session")
def inconclusive(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inconclusive")
    emulator().write_run(folder)
    next(folder.glob("reference/scores.*")).unlink()
    return compared(folder)


# Playwright holds an event loop while it lives, which would upset other modules' tests.
@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium")
    if not path:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on PATH")
    with extra("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


@pytest.fixture
def visit(browser):
    """Open a file with the network off. Any console message, dialog or request fails the test."""
    contexts, problems = [], []

    def open_page(path, fragment="", locale="en-GB", width=1280):
        viewport = {"width": width, "height": 900}
        contexts.append(browser.new_context(offline=True, locale=locale, viewport=viewport))
        page = contexts[-1].new_page()
        page.on("console", lambda message: problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(error))
        page.on("dialog", lambda dialog: (problems.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda x: x.is_navigation_request() or problems.append(x.url))
        page.goto(Path(path).as_uri() + fragment)
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert not problems


@pytest.fixture
def show(visit, tmp_path):
    def page_of(result, *more, **options):
        (tmp_path / "page.html").write_bytes(html_file.page(result))
        return visit(tmp_path / "page.html", *more, **options)

    return page_of


@pytest.fixture
def expect():
    """Playwright's assertions, which wait for the page."""
    assertions = extra("playwright.sync_api").expect
    assertions.set_options(timeout=30_000)
    return assertions
