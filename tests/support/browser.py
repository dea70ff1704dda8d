"""A headless Chromium, as the system has it."""

import os
import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

NAMES = "chromium", "chromium-browser", "google-chrome"


@contextmanager
def browser():
    path = next(filter(None, map(shutil.which, NAMES)), None)
    assert path, "Chromium is not installed; ./dev test installs it where it can."
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0  # it has no sandbox for root
    with sync_playwright() as playwright:
        options = {"args": ["--disable-gpu", "--disable-quic"], "chromium_sandbox": not is_root}
        yield playwright.chromium.launch(executable_path=path, **options)
