"""How often `mini` gets the playground's examples right.

python benchmarks/playground.py             200 fresh seeds for each
python benchmarks/playground.py sudoku      one tab's

Chromium opens the page, presses each example and Run, also with each box ticked, and notes what the page sends. Those
requests are then sent again with nothing changed but the seed. A race counts if all three modes are right. The exit
status is 1 if any example is under 98%. It needs Playwright, and `chromium` on the PATH.
"""

import argparse
import json
import re
import secrets
import shutil
import sys
import tempfile

from playwright.sync_api import sync_playwright
from served import answer, served

from sfumato.evals.tasks.puzzles import solve
from sfumato.evals.tasks.sudoku import rows

TABS = ("write", "sudoku", "fill", "schema", "race")
LEAST = 0.98
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


def numbers(first, last):
    return ", ".join(map(str, range(first, last + 1)))


PERSON = '{"name": "Ines Barlow", "age": 34, "city": "Porto"}'
ANSWERS = {
    "Count": numbers(1, 100),
    "Extract": PERSON,
    "Numbers": numbers(1, 16),
    "Record": f"Ines Barlow, 34, lives in Porto.\n{PERSON}",
    "Two holes": f"{numbers(10, 20)}\n{numbers(95, 106)}",
    "Upper case": PERSON.replace("Porto", "PORTO"),
    "Any city": PERSON,
}


def offered(page, url, tabs=TABS):
    """Yields the tab, the example's name, the box that is ticked if any, and the requests that Run sends."""
    sent = []
    page.on("request", lambda request: request.post_data and sent.append(request.post_data_json))
    page.emulate_media(reduced_motion="reduce")
    page.goto(url)
    for name in tabs:
        page.click(f"#tab-{name}")
        tab = page.locator(f"#{name}")
        for box in [None, *tab.get_by_role("checkbox").all()]:
            if box:
                box.check()
            for example in tab.locator(".examples button").all():
                example.click()
                tab.locator("[name=run]").click()
                tab.locator(".figures dd").first.wait_for()
                requests = sent[-max(1, tab.locator(".lane").count()) :]  # the first race also warms up
                yield name, example.inner_text(), box.get_attribute("name") if box else "", requests
            if box:
                box.uncheck()


def right_answer(example, request):
    if example in ANSWERS:
        return ANSWERS[example]
    clues = re.sub(r"\D", "", request["text"])
    if len(clues) != 81:
        sys.exit(f"the example {example!r} needs its answer in ANSWERS")
    return rows(solve(clues))


def is_right(connection, example, request, seed):
    stream = answer(connection, "/playground/run", request | {"seed": seed})
    done = json.loads(stream.rpartition(b"\ndata: ")[2])
    return (done.get("finish_reason"), done.get("text")) == ("stop", right_answer(example, request))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tabs", nargs="*", default=TABS, metavar="TAB", help=f"any of {', '.join(TABS)}; default: all")
    parser.add_argument("--seeds", type=int, default=200, help="how many")
    parser.add_argument("--first", type=int, default=secrets.randbits(31), help="the first seed; default: drawn")
    options = parser.parse_args()
    if options.seeds < 1 or not set(options.tabs) <= set(TABS):
        parser.error(f"it takes at least one seed, and tabs among {', '.join(TABS)}")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        sys.exit("there is no chromium on the PATH")
    seeds, poor = range(options.first, options.first + options.seeds), 0
    with served("--model", "mini") as server:
        with tempfile.TemporaryDirectory() as home, sync_playwright() as driver:
            browser = driver.chromium.launch(executable_path=chromium, args=OFFLINE, env={"HOME": home})
            examples = list(offered(browser.new_page(), server.url, options.tabs))
            browser.close()
        print(f"Seeds {seeds[0]} to {seeds[-1]}\n\n| Tab | Example | Ticked | Right |\n|---|---|---|--:|")
        with server.connect() as connection:
            for tab, example, box, requests in examples:
                right = sum(all(is_right(connection, example, one, seed) for one in requests) for seed in seeds)
                poor += right < LEAST * len(seeds)
                print(f"| {tab} | {example} | {box} | {right} of {len(seeds)} |", flush=True)
    sys.exit(f"{poor} of {len(examples)} are right less than {LEAST:.0%} of the time" if poor else 0)


if __name__ == "__main__":
    main()
