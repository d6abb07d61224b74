"""Both ways to run the page, on loopback, and a browser to open them. The tests use these too."""

import json
import os
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from vrambench.web.site import export

ROOT = Path(__file__).resolve().parents[1]
PYODIDE = ROOT / "node_modules" / "pyodide"
# No name resolves, so neither the page nor Chromium itself can reach beyond this machine.
FLAGS = ["--disable-gpu", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]


@contextmanager
def served(cwd=ROOT, **env):
    """The address of `vrambench web`."""
    command = [sys.executable, "-m", "vrambench", "web", "--no-open", "--port", "0", "--json"]
    env = os.environ | {"PYTHONPATH": str(ROOT)} | env
    with subprocess.Popen(command, cwd=cwd, env=env, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield json.loads("".join(server.stdout.readline() for _ in range(3)))["url"]
        finally:
            server.terminate()


class _Quiet(SimpleHTTPRequestHandler):
    def log_message(self, *arguments):
        pass


@contextmanager
def exported(folder):
    """The address of an export, below the root of a plain file server, as on GitHub Pages."""
    export(folder, PYODIDE)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(_Quiet, directory=folder.parent)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/{folder.name}/"
        finally:
            server.shutdown()


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)
        yield browser
        browser.close()


def open_page(browser, url, width=1280, height=900, prepare=lambda page: None):
    context = browser.new_context(
        viewport={"width": width, "height": height}, permissions=["clipboard-read", "clipboard-write"]
    )
    page = context.new_page()
    page.set_default_timeout(120_000)
    prepare(page)
    page.goto(url)
    return page


def settle(page, searches=False):
    """Wait for the answer to the latest change."""
    page.wait_for_selector("#results[aria-busy=false]", state="attached")
    if searches:
        page.wait_for_selector("#near[aria-busy=false]")
