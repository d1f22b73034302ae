import os
import shutil
import subprocess
from contextlib import ExitStack, closing

import pytest

from tests.support import missing
from tests.support.chaos import unbroken_weights
from tests.support.long_round import STEPS
from tests.support.processes import Hub


@pytest.fixture
def start_hub(tmp_path):
    with ExitStack() as hubs:
        yield lambda *flags, **how: hubs.enter_context(closing(Hub(tmp_path, *flags, **how)))


@pytest.fixture
def hub(start_hub):
    hub = start_hub().sign_up()
    yield hub
    for log in hub.folder.glob("hub-*.log"):
        assert "Traceback" not in log.read_text()


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory, tiny_student):
    """The hash of the weights that a long round gives when nothing goes wrong."""
    with closing(Hub(tmp_path_factory.mktemp("unbroken"), lease=60).sign_up()) as hub:
        return unbroken_weights(hub, tiny_student, STEPS)


class SmallDisk:
    def __init__(self, path):
        self.path = path

    def fill(self):
        with pytest.raises(OSError, match="No space"), (self.path / "filler").open("wb", buffering=0) as file:
            while True:
                file.write(bytes(2**20))

    def clear(self):
        (self.path / "filler").unlink()


@pytest.fixture
def small_disk(tmp_path):
    (path := tmp_path / "disk").mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=160m", "tmpfs", path]
    if os.geteuid() or not shutil.which("mount") or subprocess.run(mount).returncode:
        missing("Filling a disk needs the right to mount a tmpfs")
    yield SmallDisk(path)
    subprocess.run(["umount", "--lazy", path], check=True)


@pytest.fixture
def browser():
    from playwright.sync_api import expect, sync_playwright

    names = (os.environ.get("ROUNDHOUSE_TEST_BROWSER", "chromium"), "chromium-browser", "google-chrome")
    if not (program := next(filter(None, map(shutil.which, names)), None)):
        missing("Chromium is not on the PATH")
    expect.set_options(timeout=120_000)
    with (
        sync_playwright() as playwright,
        closing(playwright.chromium.launch(executable_path=program)) as chromium,
    ):
        yield chromium


@pytest.fixture
def new_page(browser):
    """Pages with their own cookies. A script error or a breach of the content policy fails the test."""
    problems = []

    def new_page():
        page = browser.new_context().new_page()
        page.set_default_timeout(120_000)
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on(
            "console",
            lambda message: "Content Security Policy" in message.text and problems.append(message.text),
        )
        page.on("dialog", lambda dialog: dialog.accept())
        return page

    yield new_page
    assert not problems
