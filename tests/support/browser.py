"""Saved pages in a headless Chromium."""

import os
import shutil
from contextlib import contextmanager

import pytest

BROWSERS = ("chromium", "chromium-browser", "google-chrome")


@contextmanager
def opened(file):
    """The loaded page. It may raise no error, open no dialog and ask for no other file."""
    executable = next(filter(None, map(shutil.which, BROWSERS)), None)
    if executable is None:
        pytest.skip("needs Chromium on the path")
    from playwright.sync_api import sync_playwright

    address, faults = file.resolve().as_uri(), []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=executable,
            args=["--disable-background-networking"],
            # Chromium's sandbox refuses to run as root.
            chromium_sandbox=not (hasattr(os, "geteuid") and os.geteuid() == 0),
        )
        try:
            page = browser.new_page(offline=True, viewport={"width": 1200, "height": 900})
            page.on("pageerror", lambda error: faults.append(error))
            page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
            page.on("request", lambda request: request.url == address or faults.append(request.url))
            page.goto(address)
            yield page
        finally:
            browser.close()
    assert not faults
