"""The playground in Chromium, against the real server."""

import math
import re
import runpy
import shutil
from itertools import pairwise
from pathlib import Path

import pytest
import seeing
from denoiser import THOUGHT
from masked import saved

import sfumato

playwright = pytest.importorskip("playwright.sync_api", reason="the playground's page is tested with Playwright")
expect = playwright.expect

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
TABS = ("write", "sudoku", "fill", "schema", "race")
SOLVED = "".join(str((3 * row + row // 3 + column) % 9 + 1) for row in range(9) for column in range(9))
# No two clues clash in either. Cell 9 can hold nothing in the first; plain backtracking takes minutes over the second.
IMPOSSIBLE = [
    "12345678." + "........9" + "." * 63,
    ".....5.8....6.1.43..........1.5........1.6...3.......553.....61........4.........",
]
MARKUP = '<img src=x onerror="alert(1)"><b>bold</b> &amp;'

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="there is no `chromium` on the PATH to show the playground")


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    expect.set_options(timeout=30_000)
    with playwright.sync_playwright() as driver:
        home = {"HOME": str(tmp_path_factory.mktemp("home"))}
        chromium = driver.chromium.launch(executable_path=CHROMIUM, args=[*OFFLINE, "--disable-gpu"], env=home)
        yield chromium.new_context(has_touch=True)
        chromium.close()


@pytest.fixture
def visit(browser, serve):
    """Opens a server's page. It may raise no error, break no rule of its policy and ask no other host."""
    page, faults = browser.new_page(), []
    page.emulate_media(reduced_motion="reduce")  # so the page shows the latest frame, and tests wait for no replay
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda line: "Failed to load resource" in line.text or faults.append(line.text))

    def open_page(server, tab=""):
        page.on("request", lambda request: request.url.startswith(server.url) or faults.append(request.url))
        page.goto(f"{server.url}/#{tab}")
        return Tab(page, tab)

    yield open_page
    page.close()
    assert not faults


class Tab:
    def __init__(self, page, name):
        self.page, self.name = page, name

    def __call__(self, selector):
        return self.page.locator(f"#{self.name}").locator(selector)

    def switch(self, name):
        self.page.click(f"#tab-{name}")
        self.name = name

    def start(self, **fields):
        for name, value in fields.items():
            self(f"[name={name}]").fill(str(value))
        self("[name=run]").press("Enter")

    def run(self, **fields):
        """Returns the figures."""
        self.start(**fields)
        expect(self(".figures dd").first).to_be_visible()
        return dict(zip(self(".figures dt").all_text_contents(), self(".figures dd").all_text_contents(), strict=True))

    def seek(self, position):
        self("[type=range]").fill(str(position))

    def paste(self, text, cell=0):
        self(".cell input").nth(cell).evaluate(
            """(cell, text) => {
                const clipboardData = new DataTransfer();
                clipboardData.setData("text", text);
                cell.dispatchEvent(new ClipboardEvent("paste", { clipboardData, bubbles: true }));
            }""",
            text,
        )


def as_rows(cells):
    return "\n".join(re.findall(".{9}", cells))


def test_with_mini_each_step_shows_the_engines_tokens_confidence_and_revisions(serve, visit):
    llm = sfumato.load("mini")
    tab = visit(serve(llm=llm, name="mini"))
    expect(tab.page.locator("#sudoku .about-mini")).to_be_visible()
    tab.switch("write")
    expect(tab(".examples button")).to_have_text(["Count", "Extract", "Solve"])

    prompt = "Solve this sudoku: " + "0" * 80 + "5"  # so many solutions that it must waver
    drafts = [event for event in llm.stream(prompt, seed=1, steps=3) if isinstance(event, sfumato.Draft)][:3]
    tab.run(prompt=prompt, seed=1, steps=3, max_tokens=89)
    tab.seek(0)
    expect(tab(".token.noise")).to_have_count(96)
    for before, draft in pairwise(drafts):
        tab.seek(draft.step + 1)
        shown = tab(".token").evaluate_all("all => all.map(one => [+one.dataset.band, one.matches('.revised')])")
        bands = [sum(math.exp(-entropy) >= edge for edge in (0.3, 0.6, 0.9, 0.99)) for entropy in draft.entropy]
        revised = [old != new for old, new in zip(before.token_ids, draft.token_ids, strict=True)]
        assert shown[:89] == [list(pair) for pair in zip(bands, revised, strict=True)][:89]
        assert any(revised) and len(set(bands)) > 1
    at = revised.index(True)
    expect(tab(".token").nth(at).locator("del")).to_have_text(llm.detokenize([before.token_ids[at]]))
    expect(tab(".token > span").nth(at)).to_have_text(llm.detokenize([draft.token_ids[at]]))


def test_a_thought_and_long_canvases_by_keyboard_alone(serve, visit):
    answer = "A line of the answer.\n" * 14
    server = serve(f"<|channel>thought\nHmm.<channel|>{answer}", canvas=256)
    tab = visit(server)
    tab.name, keys = "write", tab.page.keyboard
    expect(tab("[name=prompt]")).to_have_value(re.compile("^Explain"))
    keys.press("Tab")
    keys.press("ArrowLeft")
    expect(tab.page.locator("#race")).to_be_visible()
    keys.press("Home")
    tab("[name=think]").press("Space")
    keys.press("Control+Enter")
    expect(tab(".caption")).to_contain_text("Finished · 322 tokens")
    assert "<|think|>" in server.prompts[0]
    assert "".join(tab(".token.thought").all_text_contents()) == "<|channel>thought\nHmm.<channel|>"
    assert "".join(tab(".token:not(.thought)").all_text_contents()) == answer
    expect(tab(".shot.opens")).to_have_text(["noise", "canvas 2"])

    tab("[type=range]").press("ArrowLeft")
    expect(tab(".caption")).to_contain_text("Canvas 2 · step 2 · 256 of 256 accepted")
    expect(tab(".token.final")).to_have_count(256)
    tab(".canvas").press("ArrowRight")
    keys.press("ArrowRight")
    expect(tab(".inspector")).to_have_text('Token 2: "t" · 100.0% confidence · final')


def test_a_run_plays_itself_to_the_end(serve, visit):
    tab = visit(serve(), "write")
    tab.page.emulate_media(reduced_motion="no-preference")
    tab(".transport select").select_option(label="True speed")
    tab.start()
    expect(tab(".caption")).to_contain_text("Finished · 6 tokens")
    expect(tab(".play")).to_have_attribute("aria-label", "Play")
    tab(".shot").first.click()
    expect(tab(".caption")).to_have_text("Canvas 1 · noise")
    tab(".play").click()
    expect(tab(".canvas")).to_have_text("Hello.")


def test_a_sudoku_is_typed_or_pasted_and_its_answer_is_judged(serve, visit):
    server = serve(f"{THOUGHT}All 81 cells:\n{as_rows(SOLVED)}", canvas=256)
    tab = visit(server, "sudoku")
    tab.paste(SOLVED[:80])
    expect(tab(".error")).to_contain_text("The pasted text has 80")
    tab.paste("\ufeff" + as_rows(SOLVED[:40] + "." * 41).replace("\n", "\r\n"))
    expect(tab(".verdict")).to_have_text("40 clues")
    tab.run()
    expect(tab(".verdict")).to_have_text("Solved")
    assert as_rows(SOLVED[:40] + "0" * 41) in server.prompts[-1]
    assert "".join(tab(".guess").all_text_contents()) == SOLVED[40:]

    tab(".cell input").first.press("ArrowRight")
    tab.page.keyboard.type("x1")
    expect(tab(".verdict")).to_have_text("No solution")
    tab.run()
    expect(tab(".verdict")).to_have_text("No solution")
    expect(tab(".reasons")).to_contain_text("1 clue changed")


def test_a_grid_that_breaks_the_rules_is_not_called_solved(serve, visit):
    tab = visit(serve(as_rows(SOLVED[1] + SOLVED[1:80] + "?"), canvas=128), "sudoku")
    tab("[name=empty]").click()
    tab.run()
    expect(tab(".verdict")).to_have_text("Not solved")
    expect(tab(".reasons")).to_contain_text("in conflict")
    expect(tab(".reasons")).to_contain_text("1 cell without a digit")
    expect(tab(".reasons")).to_contain_text("A solution exists")
    tab.run(max_tokens=20)
    expect(tab(".reasons")).to_contain_text("Allow more tokens")


def test_a_puzzle_without_a_solution_is_called_so_before_and_after_a_run(serve, visit):
    tab = visit(serve(as_rows(SOLVED), canvas=128), "sudoku")
    for puzzle in IMPOSSIBLE:
        tab.paste(puzzle)
        expect(tab(".verdict")).to_have_text("No solution")
        tab.run()
        expect(tab(".verdict")).to_have_text("No solution")
        expect(tab(".reasons")).not_to_contain_text("seed")
    tab.paste("8..........36......7..9.2...5...7.......457.....1...3...1....68..85...1..9....4..")  # only hard
    expect(tab(".verdict")).to_have_text("21 clues")
    assert not "".join(tab(".guess").all_text_contents())


def test_typing_clues_moves_the_cursor_on_and_backspace_moves_it_back(serve, visit):
    tab = visit(serve(), "sudoku")
    cells, keys = tab(".cell input"), tab.page.keyboard

    def clues():
        return cells.evaluate_all("all => all.map(cell => cell.value || '0').join('')")

    tab.paste(SOLVED)
    cells.first.click()
    keys.type("53x0. 7,0006")
    assert clues() == "5300070006" + SOLVED[10:]
    expect(cells.nth(10)).to_be_focused()
    for _ in range(5):
        keys.press("Backspace")
    keys.insert_text("12")  # as a phone's keyboard may
    assert clues() == "5300012000" + SOLVED[10:]
    cells.nth(72).click()
    keys.press("Backspace")
    assert clues()[71:74] == f"{SOLVED[71]}0{SOLVED[73]}"
    tab.paste("9 8 7 | . . . | 3 2 1", cell=72)
    keys.type("4")
    assert clues()[72:] == "987000324"


def test_a_hole_is_made_and_filled_and_markup_stays_text(serve, visit):
    tab = visit(serve(f"{THOUGHT}```\n<i>one {MARKUP} three\n```", canvas=128, name=MARKUP), "fill")
    tab("[name=text]").fill("<i>one two three")
    tab("[name=text]").evaluate("box => box.setSelectionRange(7, 10)")
    tab("[name=hole]").click()
    expect(tab("[name=text]")).to_have_value("<i>one <|hole|> three")
    tab.run()
    expect(tab(".document")).to_have_text(f"<i>one {MARKUP} three")
    expect(tab(".hole.filled")).to_have_text(MARKUP)
    expect(tab.page.locator("#model")).to_contain_text(MARKUP)
    expect(tab.page.locator("img, .view i, #model b")).to_have_count(0)


def test_a_schema_shows_its_repairs_and_its_faults(serve, visit):
    tab = visit(serve('"Porto"'), "schema")
    tab.start(schema='{"const": ')
    expect(tab(".error")).to_contain_text("The schema is not JSON")
    tab.start(schema='{"type": "text"}')
    expect(tab(".error")).to_contain_text("text")
    assert tab.run(schema='{"const": "PORTO"}')["repairs"] == "1"
    expect(tab(".error")).to_be_hidden()
    expect(tab(".verdict")).to_have_text("Valid after 1 repair")
    expect(tab(".repairs li")).to_have_text(re.compile("token 3: o became O"))
    expect(tab(".document")).to_have_text('"PORTO"')
    tab.start(max_tokens=3)
    expect(tab(".verdict")).to_contain_text("Cut off")


def test_a_schemas_numbers_are_exact_on_the_way_in_and_out(serve, visit):
    number = str(2**53 + 1)
    server = serve(number)
    tab = visit(server, "schema")
    tab.run(schema=f'{{"type": "integer", "examples": [{number}]}}')
    assert number in server.prompts[-1]
    expect(tab(".document")).to_have_text(number)
    schema = f'{{"const": {number}}}'
    with tab.page.expect_request("**/run") as sent:
        tab.start(schema=schema)
    assert sent.value.post_data_json["schema"] == schema
    expect(tab(".verdict")).to_have_text("Valid, with no repair")
    expect(tab(".document")).to_have_text(number)


@pytest.mark.parametrize("name", TABS)
def test_a_refused_run_leaves_only_its_error(serve, visit, name):
    tab = visit(serve(lambda prompt: '"a"' if "const" in prompt else "a"), name)
    fields = {"fill": {"text": "<|hole|>"}, "schema": {"schema": '{"const": "a"}'}}.get(name, {})
    faults = [({"seed": -2}, "Seed: ")] + {
        "write": [({"prompt": " "}, "empty")],
        "sudoku": [],
        "fill": [({"text": "No hole"}, "holes")],
        "schema": [({"schema": '{"const": '}, "not JSON"), ({"schema": ""}, "JSON Schema: ")],
        "race": [({"prompt": " "}, "empty")],
    }[name]
    for fault, cause in faults:
        tab.run(seed=1, **fields)
        tab.start(**fault)
        expect(tab(".error")).to_contain_text(cause)
        expect(tab(".token, .shot, .figures dd, .notes li, .repairs li, .hole.filled, .chart .line")).to_have_count(0)
        expect(tab(".stage")).not_to_contain_text(re.compile("Valid|[Ss]olved|Finished|Waiting|waiting|Replay ·"))


def test_a_verdict_does_not_outlive_its_schema(serve, visit):
    tab = visit(serve("7"), "schema")
    tab.run(schema='{"type": "integer"}')
    expect(tab(".verdict")).to_contain_text("Valid")
    tab("[name=schema]").fill('{"type": "string"}')
    expect(tab(".verdict")).to_be_empty()


@pytest.mark.parametrize("name", TABS)
def test_stop_and_escape_halt_a_run_and_a_replay(serve, visit, name):
    # The reply must outlast the slowest browser.
    server = serve('"' + "1" * 3000, delay=lambda written: 0.01 if written < 200 else 0.5)
    tab = visit(server, name)
    tab.page.emulate_media(reduced_motion="no-preference")
    fields = {"fill": {"text": "<|hole|>"}, "schema": {"schema": '{"type": "string"}'}}.get(name, {})
    stop, slider = tab("[name=stop]"), tab("[type=range]")

    def halted(verdict):
        assert stop.is_disabled()
        position = slider.input_value()
        tab.page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
        assert (slider.input_value(), tab(".play").get_attribute("aria-label")) == (position, "Play")
        assert tab(".verdict").all_text_contents() in ([], [verdict])
        assert not re.search("Resolving|[Ww]aiting|Running", tab(".stage").inner_text())

    for halt in (stop.click, lambda: tab.page.keyboard.press("Escape")):
        tab.start(max_tokens=3000, **fields)
        expect(tab(".token").first).to_be_attached()
        halt()
        expect(tab(".notes")).to_have_text("stopped before the reply ended")
        halted("Stopped")
        server.wait_until_idle()

        tab.run(max_tokens=8)
        tab(".transport select").select_option(index=3 if name == "race" else 1)  # the slowest
        tab.seek(0)
        tab(".play").click()
        halt()
        halted("Paused")
        assert int(slider.input_value()) < int(slider.get_attribute("max"))


def test_escape_halts_a_tab_that_was_left(serve, visit):
    tab = visit(serve("x" * 4000, delay=0.05), "write")
    tab.start(max_tokens=4000)
    expect(tab(".token").first).to_be_attached()
    tab.page.click("#tab-fill")
    tab.page.keyboard.press("Escape")
    expect(tab(".notes")).to_have_text("stopped before the reply ended")


def test_on_a_phone_the_slider_is_seen_with_what_it_moves_and_tapped_details_stay(serve, visit):
    tab = visit(serve(as_rows(SOLVED), canvas=96), "sudoku")
    for width, height in ((740, 360), (360, 560)):
        tab.page.set_viewport_size({"width": width, "height": height})
        tab.run()
        for part in (".board", "[type=range]", ".inspector"):
            expect(tab(part)).to_be_in_viewport(ratio=0.99)
    cell = tab(".cell input").nth(1)
    cell.tap()
    expect(cell).to_have_attribute("inputmode", "none")  # or the keyboard would cover them
    expect(tab(".inspector")).to_have_text('Row 1, column 2: "2" · 100.0% confidence · final')
    cell.tap()
    expect(cell).to_have_attribute("inputmode", "numeric")
    tab("[type=range]").tap(position={"x": 2, "y": 10})
    expect(tab(".inspector")).to_have_text("Row 1, column 2: random noise")

    for name in ("write", "race"):
        tab.switch(name)
        tab.run()
        tab(".token").nth(2).tap()
        for part in ("[type=range]", ".inspector"):
            expect(tab(part)).to_be_in_viewport(ratio=0.99)
        tab("[type=range]").focus()
        expect(tab(".inspector")).to_contain_text('Token 3: "3"')


def test_every_example_that_mini_is_offered_gets_the_right_answer(serve, visit, monkeypatch):
    """For one seed. The benchmark, whose parts these are, takes hundreds."""
    monkeypatch.syspath_prepend(folder := Path(__file__).parents[2] / "benchmarks")
    benchmark = runpy.run_path(str(folder / "playground.py"))
    server = serve(llm=sfumato.load("mini"), name="mini")
    examples = list(benchmark["offered"](visit(server).page, server.url))
    assert {tab for tab, *_ in examples} == set(TABS)
    assert {box for _, _, box, _ in examples} == {"", "think", "pin"}
    for tab, example, _, requests in examples:
        assert len(requests) == (3 if tab == "race" else 1)
        for request in requests:
            done = server.events("/playground/run", **request | {"seed": 1})[-1]
            assert (done["finish_reason"], done["text"]) == ("stop", benchmark["right_answer"](example, request))


def test_the_race_runs_each_mode_alone_with_one_seed_and_replays_them_on_one_clock(serve, visit):
    server = serve("Twenty bytes of text", delay=0.005)
    tab, sent = visit(server, "race"), []
    tab.page.on("request", lambda request: request.post_data and sent.append(request.post_data_json))
    figures = tab.run()
    warm_up, timed = sent[:3], sent[3:]
    assert [one["mode"] for one in warm_up] == [one["mode"] for one in timed] == ["diffusion", "causal", "verified"]
    assert [one["seed"] for one in timed[1:]] == [int(figures["seed"])] * 2
    expect(tab(".notes li")).to_have_count(0)  # where a shared engine would be reported
    expect(tab(".lane .canvas")).to_have_text(["Twenty bytes of text"] * 3)
    expect(tab(".tally")).to_have_text([re.compile(f"^20 tokens .* {passes} passes") for passes in (2, 21, 2)])
    diffusion, causal, _ = (float(text.replace(",", "")) for text in tab(".speed b").all_text_contents())
    ratio = float(figures["diffusion over causal, same text"][:-1])
    assert ratio == pytest.approx(diffusion / causal, rel=0.1, abs=0.1)
    expect(tab(".chart .line")).to_have_count(3)
    tab.seek(0)
    expect(tab(".tally")).to_have_text(["0 tokens · 0 ms"] * 3)


def test_the_key_is_asked_for_and_kept_only_in_memory(serve, visit):
    tab = visit(serve(api_key="dummy"), "write")
    dialog = tab.page.locator("dialog")
    dialog.get_by_role("button", name="Cancel").click()
    expect(tab.page.locator("#model")).to_have_text("This server needs its API key.")
    tab.start()
    dialog.locator("input").fill("wrong")
    tab.page.keyboard.press("Enter")
    expect(dialog.locator(".error")).to_be_visible()
    dialog.locator("input").fill(" dummy ")
    tab.page.keyboard.press("Enter")
    expect(tab(".canvas")).to_have_text("Hello.")
    expect(tab.page.locator("#model")).to_have_text("sfumato · context 4,096")
    assert tab.page.evaluate("localStorage.length + sessionStorage.length + document.cookie.length") == 0
    expect(dialog.locator("input")).to_have_value("")


def test_stopping_ends_the_work_and_failures_are_explained(serve, visit):
    def script(prompt):
        if "Fail" in prompt:
            raise sfumato.errors.NumericalError("the logits are not finite")
        return "x" * 4000

    server = serve(script, delay=0.05)
    tab = visit(server, "write")
    tab.start(max_tokens=4000)
    expect(tab(".token.final").first).to_be_attached()
    tab.page.keyboard.press("Escape")
    expect(tab(".notes")).to_have_text("stopped before the reply ended")
    server.wait_until_idle()
    assert server.service.engine.stats.passes < 250  # the whole reply's
    tab.start(prompt="Fail")
    expect(tab(".error")).to_have_text("the logits are not finite")
    server.stop()
    tab.start(prompt="Hello?")
    expect(tab(".error")).to_contain_text("The server does not answer")
    expect(tab("[name=prompt]")).to_have_value("Hello?")


def test_no_tab_is_wider_than_a_phone_and_dark_is_dark(serve, visit):
    tab = visit(serve('"' + "w" * 60 + '"', canvas=64, name="owner/" + "long-name" * 6), "write")
    tab.page.set_viewport_size({"width": 340, "height": 700})
    for name in TABS:
        tab.switch(name)
        if name in ("write", "sudoku"):
            tab.run()
        assert tab.page.evaluate("document.documentElement.scrollWidth") <= 340, name
    for scheme, colour in (("light", "rgb(255, 254, 252)"), ("dark", "rgb(20, 21, 31)")):
        tab.page.emulate_media(color_scheme=scheme)
        expect(tab(".stage")).to_have_css("background-color", colour)


@pytest.mark.filterwarnings("ignore:.*unknown variant")
def test_a_masked_model_shows_its_masks(visit, serve, tmp_path):
    server = serve(llm=sfumato.load(saved("llada", tmp_path / "llada", chat=True), "cpu"))
    tab = visit(server, "write")
    tab.run()
    for position, masks in ((0, 32), (5, 27)):
        tab.seek(position)
        expect(tab(".token.mask")).to_have_count(masks)
    expect(tab(".token.revised")).to_have_count(0)
    options = {"block_length": 4, "steps": 2, "remasking": "random", "regex": "[ab]{6}"}
    reply = server.post("/v1/chat/completions", messages=[{"role": "user", "content": "Hi"}], sfumato=options).json()
    assert re.fullmatch("[ab]{6}", reply["choices"][0]["message"]["content"])
    assert server.http.get("/v1/models").json()["data"][0]["modes"] == ["auto", "diffusion"]


def test_an_image_is_dropped_or_pasted_and_can_be_removed(visit, serve, tmp_path):
    llm = sfumato.load(seeing.saved("diffusion", tmp_path), "cpu")
    tab = visit(serve(llm=llm), "write")
    expect(tab(".images")).to_be_visible()
    for seed, (kind, field) in enumerate((("DragEvent", "dataTransfer"), ("ClipboardEvent", "clipboardData"))):
        tab("[name=prompt]").evaluate(
            """(target, [kind, field, bytes]) => {
              const data = new DataTransfer();
              data.items.add(new File([new Uint8Array(bytes)], "<b>.png", { type: "image/png" }));
              const name = kind === "DragEvent" ? "drop" : "paste";
              target.dispatchEvent(new window[kind](name, { [field]: data, bubbles: true }));
            }""",
            [kind, field, list(seeing.encoded(seeing.picture(seed=seed)))],
        )
    expect(tab(".images li")).to_have_text(["<b>.png"] * 2)
    tab(".images li button").first.click()
    tab.run(max_tokens=4, steps=2)
    llm.generate("Hi", images=[seeing.picture(seed=1)], max_tokens=1, steps=1)
    assert llm.engine.runner.images.encoded == 1
