"""Takes the picture of the playground: a real run of `mini` on a Sudoku, wound back to an early step.

    python scripts/screenshot.py docs/playground.png

It needs Playwright and `chromium` on the PATH. The committed picture has the fonts Inter, EB Garamond and JetBrains
Mono (on Debian: fonts-inter, fonts-ebgaramond, fonts-jetbrains-mono). It shows the run's speed, so use a quiet machine.
"""

import argparse
import shutil
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import Locator, sync_playwright

import sfumato
from sfumato.server.app import create_app
from sfumato.server.running import Server, listen, url_of
from sfumato.server.settings import Settings

OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
SEEDS = range(1, 21)


@contextmanager
def serving() -> Iterator[str]:
    server, listener = Server(create_app(sfumato.load("mini"), Settings("mini"))), listen("127.0.0.1", 0)
    thread = threading.Thread(target=server.run, args=([listener],))
    url = url_of(listener)
    thread.start()
    try:
        yield url
    finally:
        server.should_exit = True
        thread.join()


def solves(tab: Locator, seed: int) -> bool:
    tab.get_by_label("Seed").fill(str(seed))
    tab.get_by_role("button", name="Run").click()
    tab.locator(".figures dd").first.wait_for()
    return tab.locator(".verdict").inner_text() == "Solved"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path, help="the PNG file to write")
    parser.add_argument("--step", type=int, default=2, help="the step to show; the second is the first with revisions")
    parser.add_argument("--theme", choices=("dark", "light"), default="dark")
    options = parser.parse_args()
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        sys.exit("there is no chromium on the PATH")
    with serving() as url, tempfile.TemporaryDirectory() as home, sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=OFFLINE, env={"HOME": home})
        page = browser.new_page(
            viewport={"width": 1240, "height": 800}, color_scheme=options.theme, reduced_motion="reduce"
        )
        page.goto(f"{url}/#sudoku")
        tab = page.locator("#sudoku")
        solves(tab, 0)  # the first run is cold
        if (seed := next((seed for seed in SEEDS if solves(tab, seed)), None)) is None:
            sys.exit(f"mini solved the first example with none of {len(SEEDS)} seeds")
        if not 0 <= options.step < (shots := tab.locator(".shot")).count():
            sys.exit(f"--step must be from 0 to {shots.count() - 1}, the steps of this run")
        shots.nth(options.step).click()
        page.screenshot(path=options.out)
        browser.close()
    print(f"{options.out}: seed {seed}, step {options.step}, {options.out.stat().st_size / 1000:.0f} kB")


if __name__ == "__main__":
    main()
