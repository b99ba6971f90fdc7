import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

PATIENCE_MS = 120_000  # It only ends a hang.


@pytest.fixture(scope="module")
def browser():
    """Chromium from PATH, else Playwright's own. For one module, since Playwright keeps an event loop running."""
    from playwright.sync_api import Error, expect, sync_playwright

    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        program = shutil.which("chromium") or shutil.which("chromium-browser")
        if not program and not Path(playwright.chromium.executable_path).exists():
            subprocess.run([sys.executable, "-m", "playwright", "install", "chromium"], check=False)
        try:
            launched = playwright.chromium.launch(executable_path=program)
        except Error as error:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"Chromium does not start: {error.message[:300]}")
        yield launched
        launched.close()


@pytest.fixture
def page(browser):
    """The test fails if a script does, or if a page breaks its own Content-Security-Policy."""
    context = browser.new_context(permissions=["clipboard-read", "clipboard-write"], reduced_motion="reduce")
    context.set_default_timeout(PATIENCE_MS)
    page = context.new_page()
    faults = []
    page.on("pageerror", faults.append)
    page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
    yield page
    context.close()
    assert faults == []


@pytest.fixture
def site(kiln, page):
    """The dashboard's URL for `kiln`, with `page` signed in as its admin."""
    from tests.support.dashboard import served, sign_in

    with served(kiln) as url:
        sign_in(page, url, kiln.keys["admin"])
        yield f"{url}/dashboard"
