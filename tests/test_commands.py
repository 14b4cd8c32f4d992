"""The `vllm-dllm` commands, on the bundled models."""

import json
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from tests import copies
from vllm_dllm.checkpoints import NAMES
from vllm_dllm.checkpoints.tasks import draw_problems
from vllm_dllm.cli import evaluate
from vllm_dllm.cli.answers import Generation, Score
from vllm_dllm.cli.canvas import Canvas, Cell
from vllm_dllm.cli.main import main
from vllm_dllm.cli.trace import page
from vllm_dllm.frontend.flags import read_decoding_config

SORT_FILE = Path(__file__).parents[1] / "examples/sort.jsonl"


def run(*arguments):
    return main([str(argument) for argument in arguments])


@pytest.mark.parametrize("name", NAMES)
def test_path_prints_a_small_checkpoint(name, capsys):
    assert run("path", name) == 0
    sizes = {
        file.name: file.stat().st_size for file in Path(capsys.readouterr().out.strip()).iterdir()
    }
    assert sizes["model.safetensors"] < sum(sizes.values()) < 15e6


def test_the_demo_shows_fewer_passes_at_the_same_accuracy(tmp_path):
    assert run("demo", "--prompts", 24, "--seed", 3, "--json", tmp_path / "demo.json") == 0
    written = json.loads((tmp_path / "demo.json").read_bytes())
    rows = {(row["model"], row["decoding"]): row for row in written["rows"]}
    assert written["version"] == 1 and len(rows) == 9
    for (model, policy), row in rows.items():
        assert row["accuracy"] > 0.85 and row["tokens"] > 24 * 30
        if policy != "fixed":
            assert rows[model, "fixed"]["forward_passes"] > 1.5 * row["forward_passes"]


def test_wilsons_interval():
    assert Score(100, 90, 1, 1, 1).interval == pytest.approx((0.8256, 0.9448), abs=1e-4)


def test_eval_resumes_where_it_was_interrupted(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(evaluate, "BATCH", 8)
    answer, batches = Generation.answer, []

    def interrupted_once(self, llm, prompts, setting, first=0):
        batches.extend([(setting["decoding"], first)] if setting else [])
        if setting and len(batches) == 4:
            raise KeyboardInterrupt
        return answer(self, llm, prompts, setting, first)

    monkeypatch.setattr(Generation, "answer", interrupted_once)
    command = ["eval", "tiny-sdar", "--task", SORT_FILE, "--out", tmp_path]
    command += ["--decoding", "asrd", "--decoding", "fixed:tokens_per_step=2"]
    assert run(*command) == 130
    with (tmp_path / "answers.jsonl").open("a") as log:
        log.write('{"setting": {"decod')
    assert run(*command) == 0
    assert batches == [("asrd", 0), ("asrd", 8), ("fixed", 0), ("fixed", 8), ("fixed", 8)]
    asrd, fixed = json.loads((tmp_path / "results.json").read_bytes())["rows"]
    assert asrd["prompts"] == fixed["prompts"] == 12
    assert asrd["interval"][0] < 0.9 < asrd["accuracy"]
    assert 1 < fixed["tokens_per_pass"] <= 2 < asrd["tokens_per_pass"]
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    assert run(*command, "--seed", 1) == 2
    assert "holds a run with another seed" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--task", "sorting"], "neither a file nor one of all, arithmetic"),
        (["--decoding", "asrd:window"], "write 'window' as name=value"),
        (["--decoding", "s2d2"], "a bidirectional model has none"),
        (["--task", SORT_FILE, "--max-model-len", 70], "line 1: the prompt's"),
    ],
)
def test_bad_input_is_named(tmp_path, capsys, arguments, complaint):
    assert run("eval", "tiny-llada", "--out", tmp_path, *arguments) == 2
    assert complaint in capsys.readouterr().err


@pytest.mark.parametrize("answers", [True, False])
def test_tune_writes_a_preset_that_the_flag_reads(tmp_path, capsys, answers):
    task, preset = tmp_path / "task.jsonl", tmp_path / "preset.json"
    rows = map(json.loads, SORT_FILE.read_text().splitlines())
    task.write_text("\n".join(json.dumps(r if answers else {"prompt": r["prompt"]}) for r in rows))
    assert run("tune", "tiny-llada", "--task", task, "--trials", 6, "--out", preset) == 0
    assert ("accuracy, confirmed" if answers else "agreement, confirmed") in capsys.readouterr().out
    flags = ["--decoding-config", preset, "--decoding", "{}", "--out", tmp_path]
    assert run("eval", "tiny-llada", "--task", SORT_FILE, *flags) == 0
    (row,) = json.loads((tmp_path / "results.json").read_bytes())["rows"]
    assert row["tokens_per_pass"] > 3 and row["accuracy"] > 0.9
    assert "decoding" in read_decoding_config(str(preset))


@pytest.fixture
def browser_page():
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("no Chromium on PATH")
    with sync_playwright() as playwright:
        opened, errors = playwright.chromium.launch(executable_path=chromium).new_page(), []
        opened.on("pageerror", errors.append)
        opened.on("request", lambda r: r.url.startswith(("file:", "data:")) or errors.append(r.url))
        yield opened
        assert errors == []


def test_the_trace_page_steps_through_every_policy(tmp_path, capsys, request):
    shuffle, html = draw_problems(4)[3], tmp_path / "trace.html"
    settings = [
        "asrd:threshold=0.1,streak_from=commit,final_check=true",
        "dico",
        "s2d2:router=always",
    ]
    flags = [part for setting in settings for part in ("--decoding", setting)]
    assert run("trace", "tiny-sdar", shuffle.prompt, "--html", html, *flags) == 0
    assert "dico: step" in capsys.readouterr().out

    browser = request.getfixturevalue("browser_page")
    browser.goto(html.as_uri())
    seen, slider = set(), browser.get_by_label("Step")
    for step in range(1, int(slider.get_attribute("max")) + 1):
        slider.fill(str(step))
        seen |= set(
            browser.evaluate("[...runs.querySelectorAll('.cell')].flatMap(c => [...c.classList])")
        )
        seen |= set(" ".join(browser.locator("h2 small").all_inner_texts()).split())
    assert seen >= {"mask", "anchor", "remasked", "seed", "cluster", "accepted", "rejected"}
    assert seen >= {"divide", "conquer", "verify", "done"}
    assert shuffle.accepts(browser.locator(".cells").nth(2).text_content().split("∎")[0])
    browser.get_by_text("Play").click()
    # A step shows for a moment only, which a wait that backs off can miss.
    browser.wait_for_function("() => counter.textContent.startsWith('step 2 of')")


def test_text_stays_text_in_the_page(tmp_path, browser_page):
    markup = "</script><!--<img src=x onerror=alert(1)> TRACE_DATA &amp;"
    canvas = Canvas(markup, 0, None, [(markup, [Cell(markup, 0.5)])])
    (html := tmp_path / "trace.html").write_text(page(markup, markup, [canvas]), "utf-8")
    browser_page.goto(html.as_uri())
    for selector in ("#model", "#prompt", ".cells"):
        assert browser_page.locator(selector).text_content() == markup
    assert browser_page.locator("img").count() == 0


OWN_CODE = """
import transformers

class Config(transformers.Qwen3Config):
    model_type = "sdar"

class Model(transformers.Qwen3ForCausalLM):
    config_class = Config

    def forward(self, input_ids, attention_mask=None, **kwargs):
        return super().forward(input_ids, attention_mask={mask}, **kwargs)
"""


@pytest.mark.parametrize(("mask", "verdict"), [("attention_mask", "pass"), ("None", "FAIL")])
def test_check_compares_with_the_checkpoints_own_code(tmp_path, capsys, mask, verdict):
    folder = copies.write_small_copy(copies.SDAR, tmp_path / verdict)
    config = json.loads((folder / "config.json").read_bytes())
    config["auto_map"] = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "own.py").write_text(OWN_CODE.format(mask=mask))
    status = run("check", folder, "--dtype", "float32", "--trust-remote-code")
    table = [
        line.split("|")[1:3] for line in capsys.readouterr().out.splitlines() if line[:2] == "| "
    ]
    results = {check.strip(): result.strip() for check, result in table[1:]}
    assert results.pop("the checkpoint's own code") == verdict
    assert list(results.values()) == ["pass"] * 6 and status == (verdict == "FAIL")
