"""`vllm-dllm trace`: what it makes of the engine's frames, and its page in a browser."""

import contextlib
import io
import json
import random
import re
import shutil
from functools import cache

import pytest
from playwright.sync_api import expect, sync_playwright
from tokenizers import Tokenizer, decoders, models

from tests.support import ROOT
from vllm_dllm.checkpoints import checkpoint_path
from vllm_dllm.checkpoints.tasks import draw_problems
from vllm_dllm.frontend.report import Report
from vllm_dllm.tools.cli import trace
from vllm_dllm.tools.cli.answers import Generation
from vllm_dllm.tools.cli.main import main
from vllm_dllm.tools.cli.tracing.canvas import Canvas, Cell, Reading, token_texts
from vllm_dllm.tools.cli.tracing.page import VERSION, page
from vllm_dllm.tools.cli.tracing.summary import cost, verdict
from vllm_dllm.tools.engine import running_engine

TOKENIZER = Tokenizer.from_file(str(checkpoint_path("tiny-sdar") / "tokenizer.json"))
END = TOKENIZER.token_to_id("<|im_end|>")
SHUFFLE = draw_problems(4)[3]
SETTINGS = ["asrd:threshold=0.1,streak_from=commit,final_check=true", "dico", "s2d2:router=always"]
SETTINGS += ["asrd-mask:threshold=0.1,final_check=true", "fixed:lookahead=7"]
PHONE = {"width": 390, "height": 800}


@cache
def decode(tokens):
    return TOKENIZER.decode(list(tokens), skip_special_tokens=False)


def frame(tokens, confidence=None, start=0, phase="", guesses=None, shadow=None, **marks):
    return {
        "start": start,
        "phase": phase,
        "shares_pass": False,
        "tokens": tokens,
        "confidence": confidence or [0.5] * len(tokens),
        "candidate": guesses or tokens,
        "top": guesses or tokens,
        "token_probability": shadow or [None] * len(tokens),
        "marks": marks,
    }


def canvas_of(*frames, label="fixed", max_tokens=1000):
    canvas = Canvas(label, 0, max_tokens, [END], decode, report=Report(len(frames)))
    for added in frames:
        canvas.add(added)
    return canvas


def ids(text):
    return TOKENIZER.encode(text).ids


def rejection(likeliest):
    drafted = frame(ids("xyz"), [0.9, 0.4, 0.3], masked=[0, 1, 2], draft=[0, 1, 2])
    flags = {"masked": [2], "written": [0, 1], "accepted": [0], "rejected": [1, 2]}
    verified = frame(ids("xqz"), [0.6] * 3, 0, "verify", ids(f"x{likeliest}z"), **flags)
    return canvas_of(drafted, verified, label="s2d2")


def remask():
    written = frame(ids("xyz"), [0.14, 0.2, 0.3], written=[0, 1, 2], pending=[0, 1, 2])
    flags = {"masked": [1], "remasked": [1], "written": [2], "shadowed": [0, 1]}
    checked = frame(ids("xyq"), [0.97, 0.6, 0.8], 0, "", ids("xkq"), [0.97, 0.05, None], **flags)
    return canvas_of(written, checked, label="asrd")


def test_a_rejected_draft_gives_way_to_a_token_that_is_kept():
    assert rejection("q").steps[1].cells == [
        Cell("x", 0.9, ("written", "accepted"), reading=Reading("x", 0.6)),
        Cell("q", 0.6, ("written", "replacement"), "y", 0.4, Reading("q", 0.6)),
        Cell(None, 0.3, ("discarded",), "z", 0.3, Reading("z", 0.6)),
    ]
    assert rejection("k").steps[1].cells[1].confidence is None  # 0.6 is then another token's


def test_a_token_keeps_the_confidence_with_which_it_was_written():
    assert remask().steps[1].cells == [
        Cell("x", 0.14, ("shadowed",), reading=Reading("x", 0.97, 0.97)),
        Cell(None, 0.2, ("remasked", "shadowed"), "y", 0.2, Reading("k", 0.6, 0.05)),
        Cell("q", 0.8, ("edited",), "z", 0.3, Reading("q", 0.8)),
    ]


def test_tokens_after_the_end_or_the_limit_are_no_part_of_the_answer():
    x, y = ids("xy")
    ended = canvas_of(frame([x, END, y, END])).steps[0].cells
    assert [cell.marks for cell in ended] == [(), ("end",), ("past",), ("past", "end")]
    cut = canvas_of(frame([x, y, x]), max_tokens=2).steps[0].cells
    assert [cell.marks for cell in cut] == [(), (), ("past",)]


def test_a_character_that_spans_tokens_is_whole_or_absent():
    tokens = ids("谢谢 🙂 café")
    assert "".join(token_texts(tokens, decode)) == "谢谢 🙂 café"
    assert list(token_texts([tokens[0], None, *tokens[2:6]], decode)) == ["", None, *[""] * 3, "谢"]


def test_a_sentencepiece_tokenizer_keeps_its_spaces():
    pieces = ["▁a", "▁b", *(f"<0x{byte:02X}>" for byte in "谢é".encode())]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    assert "".join(token_texts([*range(7), 0], tokenizer.decode)) == "a b谢é a"


def finished(label, passes, rows, cut_off=False):
    canvas = canvas_of(frame(ids("xy")), label=label)
    canvas.report, canvas.cut_off = Report(passes, rows=rows), cut_off
    return canvas


def test_the_verdict_weighs_rows_too_and_only_whole_answers():
    slow, fast, cut = finished("a", 9, 100), finished("b", 4, 2000), finished("c", 1, 9, True)
    loses = "c was cut off by the length limit, and cannot win."
    assert verdict([slow, fast, cut]) == (
        "b needed the fewest forward passes: 4. a needed the fewest rows: 100. "
        f"All that finished gave the same answer. {loses}"
    )
    assert verdict([slow, cut]) == f"a needed 9 forward passes. {loses}"
    assert verdict([cut]).startswith("c was cut off")
    assert "It also needed the fewest rows: 50." in verdict([slow, finished("d", 2, 50)])


def test_the_totals_admit_to_rows_that_they_leave_out():
    canvas = Canvas("auto", 0, 9, [], decode, True, report=Report(guesses=5, accepted_guesses=2))
    assert "2 of 5 guesses, and under auto the rows of its misses are not counted." in cost(canvas)


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    """Runs the command, and returns its page, the page's data, and what it printed."""

    def run(prompt, settings, *flags):
        html = tmp_path_factory.mktemp("trace") / "trace.html"
        flags += tuple(f"--decoding={setting}" for setting in settings)
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            assert main(["trace", "tiny-sdar", prompt, f"--html={html}", *flags]) == 0
        return html, data_of(html.read_text("utf-8")), printed.getvalue()

    with contextlib.ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        engines = []

        def shared_engine(*args, **kwargs):
            """The first run starts the real engine as it likes, and the others use it too."""
            if not engines:
                engines.append(stack.enter_context(running_engine(*args, **kwargs)))
            return contextlib.nullcontext(engines[0])

        patch.setattr(trace, "running_engine", shared_engine)
        yield run


@pytest.fixture(scope="module")
def traced(command):
    return command(SHUFFLE.prompt, SETTINGS)


@pytest.fixture(scope="module")
def sampled_and_cut(command):
    flags = "--temperature=1", "--seed=6", "--max-tokens=22"
    return command(SHUFFLE.prompt, ["s2d2:router=always", "threshold:threshold=0.01"], *flags)


@pytest.fixture(scope="module")
def chromium():
    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("no Chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def phone(chromium):
    opened, errors = chromium.new_page(viewport=PHONE, has_touch=True), []
    opened.on("pageerror", errors.append)
    opened.on("request", lambda r: r.url.startswith(("file:", "data:")) or errors.append(r.url))
    yield opened
    opened.close()
    assert errors == []


def show(phone, folder, html):
    (folder / "trace.html").write_text(html, "utf-8")
    phone.goto((folder / "trace.html").as_uri() + "#9999")


def detail(phone):
    return phone.locator("#detail").text_content()


def scrolls_sideways(phone):
    return phone.evaluate("document.documentElement.scrollWidth") > PHONE["width"]


def test_the_last_picture_is_the_engines_answer(traced):
    _, data, printed = traced
    for run in data["runs"]:
        kept = [text for text, _, marks, *_ in run["steps"][-1]["cells"] if "past" not in marks]
        assert "".join(kept) == run["answer"] + "<|im_end|>"
        assert run["passes"] == sum(not step["shares_pass"] for step in run["steps"])
    shared = data["runs"][4]
    assert f"step {len(shared['steps'])}, done in {shared['passes']} passes" in printed
    assert shared["passes"] < len(shared["steps"])
    assert SHUFFLE.accepts(data["runs"][2]["answer"])
    best = min(data["runs"], key=lambda run: run["passes"])
    assert f"{best['label']} needed the fewest forward passes: {best['passes']}." in printed
    assert data["verdict"] in printed and "dico: step" in printed


def test_a_run_shows_what_its_guesses_and_shadows_cost(traced, phone):
    html, data, printed = traced
    plain, shadows, ahead = (data["runs"][index] for index in (1, 3, 4))
    totals, hits = ahead["totals"], sum(step["shares_pass"] for step in ahead["steps"])
    assert totals["guesses"] > totals["accepted_guesses"] == hits
    assert totals["rows"] > plain["totals"]["rows"] and ahead["passes"] < plain["passes"]
    phone.goto(html.as_uri())
    for shown in (phone.locator("#runs").text_content(), " ".join(re.findall(r"[^\s│]+", printed))):
        assert f"{ahead['passes']} passes and {totals['rows']:,} rows" in shown
        assert f"Lookahead hit {hits} of {totals['guesses']} guesses." in shown
        assert f"Shadow rows made {shadows['totals']['shadow_checks']} checks." in shown
    assert f"{totals['rows']:,} rows" in phone.locator("#tracks").text_content()


def test_no_run_gets_the_prompts_rows_from_another(command):
    _, data, _ = command(SHUFFLE.prompt * 12, ["fixed", "fixed:lookahead=0"], "--max-tokens=2")
    first, second = (run["totals"]["rows"] for run in data["runs"])
    assert first == second


def test_an_answer_that_is_cut_off_says_so_and_the_sampling_is_stated(sampled_and_cut, phone):
    html, data, printed = sampled_and_cut
    assert data["sampling"] == {"temperature": 1, "seed": 6, "max_tokens": 22, "chat": True}
    phone.goto(html.as_uri() + "#9999")
    for shown in (phone.locator("body").inner_text(), printed):
        assert "temperature 1, seed 6 and at most 22 tokens" in shown
        assert shown.count("Cut off at 22 tokens") == 2 and "Every answer was cut off" in shown
        assert not re.search("done in|finished|fewest", shown)


def test_the_timeline_crowns_no_answer_that_is_cut_off(phone, tmp_path):
    runs = [finished("a", 9, 100), finished("b", 4, 2000), finished("c", 1, 9, True)]
    show(phone, tmp_path, page("m", "p", Generation(), runs))
    assert phone.locator("#tracks .note").all_text_contents() == [
        "a: 9 passes, 100 rows",
        "b: 4 passes, the fewest, 2,000 rows",
        "c: cut off after 1 pass, 9 rows",
    ]


def test_a_drawn_replacement_has_its_own_confidence(sampled_and_cut):
    steps, drawn = sampled_and_cut[1]["runs"][0]["steps"], 0
    for step in steps:
        for position, (text, confidence, marks, *_) in enumerate(step["cells"]):
            assert text is None or confidence is not None
            if "replacement" in marks and text != (reading := step["readings"][str(position)])[0]:
                assert 0 < confidence <= min(reading[1], 1.001 - reading[1])
                assert steps[-1]["cells"][position][1] == confidence
                drawn += 1
    assert drawn


def test_a_click_during_play_counts_however_long_it_takes(traced, phone):
    phone.clock.install()
    phone.goto(traced[0].as_uri())
    phone.get_by_text("Play").click()
    phone.locator(".cells .cell").first.hover()
    phone.mouse.down()
    phone.clock.run_for(1200)
    phone.mouse.up()
    assert detail(phone).startswith(f"{SETTINGS[0]}. Position 1: ")
    paused_at = int(phone.locator("#step").input_value())
    phone.clock.run_for(1200)
    assert int(phone.locator("#step").input_value()) > paused_at


def test_the_chosen_token_stays_in_view_unless_the_reader_leaves_it(traced, phone):
    phone.goto(traced[0].as_uri() + "#3")
    phone.locator("section").last.locator(".cell").first.tap()
    assert detail(phone).startswith("fixed:lookahead=7. Position 1: ")
    hidden_at = phone.evaluate("""() => [next, back].flatMap(button =>
        Array.from({length: step.max}).flatMap(() => {
            button.click();
            const chosen = runs.querySelector('.chosen');
            const {left, right, top, bottom} = chosen.getBoundingClientRect();
            const at = y => document.elementFromPoint((left + right) / 2, y);
            return [top + 1, bottom - 1].every(y => chosen.contains(at(y))) ? [] : [step.value];
        }))""")
    assert hidden_at == []
    assert phone.evaluate("() => { scrollTo(0, 0); next.click(); return scrollY; }") == 0


def test_a_timeline_that_is_cut_says_how_much_lies_beyond(traced, phone):
    phone.goto(traced[0].as_uri())
    earlier, later = phone.locator("#earlier"), phone.locator("#later")
    expect(later).to_have_text(re.compile(r"[1-9]\d* later steps"))
    expect(earlier).to_be_hidden()
    later.tap()
    expect(earlier).to_be_visible()
    phone.locator("#step").press("End")
    expect(later).to_be_hidden()
    phone.set_viewport_size({"width": 1600, "height": 900})
    expect(phone.locator("#beyond")).to_be_hidden()


def test_the_page_steps_through_every_policy_and_explains_what_it_shows(traced, phone):
    html, data, _ = traced
    phone.goto(html.as_uri())
    assert phone.locator("#verdict").text_content() == data["verdict"]
    seen = phone.evaluate("""() => Array.from({length: step.max}).flatMap(() => {
        const classes = [...runs.querySelectorAll('.cells *')].flatMap(c => [...c.classList]);
        next.click();
        return classes;
    })""")
    marks = set(seen) - {"cell", "token"}
    assert marks >= {"anchor", "remasked", "seed", "cluster", "accepted", "rejected", "replacement"}
    assert "shadowed" in marks
    assert all(phone.locator(f"#legend .{name}").count() for name in [*marks, *data["phases"]])
    assert data["phases"].keys() >= {"divide", "conquer", "verify"}
    assert not scrolls_sideways(phone)
    phone.get_by_text("Play").click()
    # A step shows for a moment only, which a wait that backs off can miss.
    phone.wait_for_function("() => counter.textContent.startsWith('step 2 of')")


def test_the_timeline_leads_to_each_remask_and_verification(traced, phone):
    html, data, _ = traced
    phone.goto(html.as_uri())
    verifications = sum(step["phase"] == "verify" for step in data["runs"][2]["steps"])
    assert phone.locator(".track :is(.verification, .rejection)").count() == verifications
    for event, mark in (("remask", "remasked"), ("rejection", "replacement")):
        phone.locator(f".track .{event}").last.tap()
        assert phone.locator(f".cells .{mark}").count() > 0
    missed = phone.evaluate("""() => [...tracks.querySelectorAll('.event')].filter(sign => {
        sign.scrollIntoView({block: 'center', inline: 'center'});
        const {left, right, top, bottom} = sign.getBoundingClientRect();
        const corners = [left + 1, right - 1].flatMap(x => [top + 1, bottom - 1].map(y => [x, y]));
        const isCovered = corners.some(at => document.elementFromPoint(...at) !== sign);
        return isCovered || Math.min(right - left, bottom - top) < 24;
    }).map(sign => sign.title)""")
    assert missed == []


def test_the_page_shows_real_shadow_verdicts_and_shared_passes(traced, phone):
    html, data, _ = traced
    steps = data["runs"][3]["steps"]
    number, position = next(
        (number, position)
        for number, step in enumerate(steps, 1)
        for position, (_, _, marks, *_) in enumerate(step["cells"])
        if {"shadowed", "remasked"} <= set(marks)
    )
    token, confidence, *_ = steps[number - 2]["cells"][position]
    _, guessed, shadow = steps[number - 1]["readings"][str(position)]
    assert shadow < guessed
    phone.goto(f"{html.as_uri()}#{number}")
    phone.locator("section").nth(3).locator(".cell").nth(position).tap()
    assert f"written with confidence {confidence:.3f}" in detail(phone)
    assert f"gave {json.dumps(token)} the probability {shadow:.3f}" in detail(phone)

    shares = [step["shares_pass"] for step in data["runs"][4]["steps"]]
    assert phone.locator(".track .shared").count() == sum(shares)
    first = shares.index(True)  # counted from 1, this is the step before
    phone.locator("#step").fill(str(first))
    caption = phone.locator(".caption").nth(4).text_content()
    assert re.search(f"Steps {first} (and|to) {shares.index(False, first)} share one pass", caption)


def test_a_choice_is_made_by_keyboard_and_outlasts_steps_and_history(phone, tmp_path):
    show(phone, tmp_path, page("m", "p", Generation(), [remask(), rejection("q"), rejection("k")]))
    phone.get_by_label("Confidence as numbers").check()
    phone.locator(".event").last.focus()
    for key in ("Tab", "ArrowRight"):
        phone.keyboard.press(key)
    assert 'took away "y", written with confidence 0.200. Its shadow gave "y"' in detail(phone)
    assert 'guessed "k", with confidence 0.600. The token goes.' in detail(phone)
    phone.keyboard.press("PageUp")
    assert detail(phone).startswith('asrd. Position 2: "y". Written with confidence 0.200.')
    for key in ("PageDown", "Tab", "Tab", "End", "ArrowLeft"):
        phone.keyboard.press(key)
    assert 'likeliest token is "k"' in detail(phone) and "did not report its confidence" in detail(
        phone
    )
    phone.locator(".cells .replacement").first.click()
    replaced = detail(phone)
    assert '"q". Written with confidence 0.600. This step took away "y", drafted' in replaced

    def assert_shows(step, text):
        expect(phone.locator("#counter")).to_have_text(f"step {step} of 2")
        assert phone.locator("#step").input_value() == str(step) and phone.url.endswith(f"#{step}")
        assert text in detail(phone) and phone.locator(".chosen").count() == 1
        assert phone.locator("#numbers").is_checked() and phone.locator("#runs.numbers").count()

    phone.goto(phone.url.replace("#2", "#1"))
    assert_shows(1, "Drafted with confidence 0.400")
    phone.go_back()
    assert_shows(2, replaced)
    phone.goto("data:text/html,elsewhere")
    phone.go_back()
    assert_shows(2, replaced)
    phone.get_by_role("button", name="Back").tap()
    phone.reload()
    assert_shows(1, "Drafted with confidence 0.400")


def test_a_long_answer_in_many_scripts_reads_whole_on_a_phone(phone, tmp_path):
    text = "谢谢 🙂 café cafe\u0301 👩\u200d🔬 नमस्ते Привет\n" * 7
    tokens, frames = [*ids(text), END], []
    assert len(tokens) > 450
    for start in range(0, len(tokens), 16):
        block = tokens[start : start + 16]
        masks = random.Random(start).sample(range(len(block)), len(block) // 2)
        first = [column for column in range(len(block)) if column not in masks]
        frames.append(frame(block, start=start, masked=masks, written=first))
        frames.append(frame(block, start=start, written=masks))
    canvas = canvas_of(*frames)
    canvas.answer = text
    html = page("/models/" + "m" * 200, "Read /srv/" + "folder_" * 40, Generation(), [canvas])
    assert "\\ufffd" not in html
    show(phone, tmp_path, html)

    cells = phone.locator(".cells .cell").all_text_contents()
    assert "".join(cells).replace("⋯", "").replace("↵", "\n") == text + "∎"
    assert {"谢", "🙂", "e\u0301", "👩\u200d🔬"} <= set(cells)
    assert phone.locator(".answer").text_content() == text
    assert not scrolls_sideways(phone)

    phone.locator(".cells .cell").nth(2).tap()
    assert '"谢". Written with confidence 0.500.' in detail(phone)
    phone.get_by_label("Confidence as numbers").press("Space")
    below = phone.evaluate("getComputedStyle(runs.querySelector('.cell'), '::after').content")
    assert below == '"0.50"'


def test_text_stays_text_in_the_page(phone, tmp_path):
    markup = "</script><!--<img src=x onerror=alert(1)> TRACE_DATA &amp;"
    canvas = Canvas(markup, 0, 1, [], lambda _: markup, answer=markup)
    canvas.add(frame([0], phase=markup, **{markup: [0]}))
    show(phone, tmp_path, page(markup, markup, Generation(), [canvas]))
    for selector in ("#model", "#prompt", ".cells", ".answer", "#legend .own", "#legend b"):
        assert phone.locator(selector).text_content() == markup
    assert phone.locator("img").count() == 0


def data_of(html):
    return json.loads(re.search(r'id="data"[^>]*>(.*?)</script>', html, re.DOTALL)[1])


def fields_of(data):
    run = data["runs"][0]
    return set(data), set(run), set(run["steps"][0])


def test_the_data_has_the_fields_of_its_version_and_of_every_earlier_one():
    """A page holds its own viewer. What can break is a program that reads the data of new pages."""
    current = fields_of(data_of(page("m", "p", Generation(), [remask()])))
    for version in range(1, VERSION + 1):
        stored = data_of((ROOT / f"tests/stored/trace-v{version}.html").read_text("utf-8"))
        assert stored["version"] == version
        assert all(old <= new for old, new in zip(fields_of(stored), current, strict=True))


def test_the_viewer_shows_the_stored_data_of_its_version(phone, tmp_path):
    stored = data_of((ROOT / f"tests/stored/trace-v{VERSION}.html").read_text("utf-8"))
    viewer = (ROOT / "vllm_dllm/tools/cli/tracing/trace.html").read_text("utf-8")
    show(phone, tmp_path, viewer.replace("TRACE_DATA", json.dumps(stored)))
    answers = [text.split("∎")[0] for text in phone.locator(".cells").all_text_contents()]
    assert answers == ["Sorted: 1, 2, 4, 5, 9, 10, 12, 13, 15, 17, 18, 21, 22, 23."] * 2
