"""The system's Chromium, headless, and unable to reach any host."""

from contextlib import closing, contextmanager
from shutil import which

from playwright.sync_api import sync_playwright

EXECUTABLE = which("chromium")
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]


@contextmanager
def chromium():
    with (
        sync_playwright() as playwright,
        closing(playwright.chromium.launch(executable_path=EXECUTABLE, args=OFFLINE)) as browser,
    ):
        yield browser
