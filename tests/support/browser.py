"""A headless Chromium, as the system has it."""

import os
import shutil
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

from playwright.sync_api import sync_playwright

NAMES = "chromium", "chromium-browser", "google-chrome"
WEBGPU = "--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader", "--enable-features=Vulkan"


@contextmanager
def browser(flags=("--disable-gpu",)):
    path = next(filter(None, map(shutil.which, NAMES)), None)
    assert path, "Chromium is not installed; ./dev test installs it where it can."
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0  # it has no sandbox for root
    with sync_playwright() as playwright:
        options = {"args": [*flags, "--disable-quic"], "chromium_sandbox": not is_root}
        yield playwright.chromium.launch(executable_path=path, **options)


class _QuietFiles(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@contextmanager
def served(folder):
    """Yields the address of a web server for the folder, on this machine."""
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(_QuietFiles, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
