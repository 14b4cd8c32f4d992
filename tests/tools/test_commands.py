"""The `vllm-dllm` commands, on the bundled models."""

import csv
import fcntl
import json
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from typing import get_args

import pytest
import torch
from safetensors.torch import save_file
from vllm import EngineArgs
from vllm.config.lora import MaxLoRARanks
from vllm.utils.argparse_utils import FlexibleArgumentParser

from tests.stored import STORED, assert_keeps_fields
from tests.support import ROOT
from vllm_dllm.checkpoints import ALL_NAMES, checkpoint_path
from vllm_dllm.checkpoints.tasks import draw_problems
from vllm_dllm.config.hardware import describe_hardware
from vllm_dllm.decoding.presets import bundled_presets
from vllm_dllm.frontend.flags import read_decoding_config
from vllm_dllm.frontend.settings import check_names, parse_setting
from vllm_dllm.policies import registry
from vllm_dllm.policies.registry import BUILT_IN
from vllm_dllm.tools.cli import adapter, evaluate
from vllm_dllm.tools.cli.answers import Generation, Score
from vllm_dllm.tools.cli.comparison import plot
from vllm_dllm.tools.cli.comparison.sources import Sources
from vllm_dllm.tools.cli.engine_flags import check_engine_flags
from vllm_dllm.tools.cli.main import main
from vllm_dllm.tools.cli.tuning.search import finalists
from vllm_dllm.tools.cli.tuning.spaces import Range, space_of
from vllm_dllm.tools.cli.tuning.trials import Trial

SORT_FILE = ROOT / "examples/sort.jsonl"
SORTS = [json.loads(line) for line in SORT_FILE.read_text().splitlines()]


@pytest.fixture(autouse=True)
def no_figure(monkeypatch):
    """Each takes a second. The rescoring below, in a process of its own, draws one."""
    monkeypatch.setattr(plot, "save_plots", lambda *_: None)


def run(*arguments):
    return main([str(argument) for argument in arguments])


def rows_in(folder):
    return json.loads((folder / "results.json").read_bytes())["rows"]


def texts_in(folder):
    return [json.loads(line)["text"] for line in (folder / "judged.jsonl").read_text().splitlines()]


def trials_of(preset):
    return list(map(json.loads, preset.with_suffix(".trials.jsonl").read_text().splitlines()))


def write_task(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


@pytest.mark.parametrize("name", ALL_NAMES)
def test_path_prints_a_small_checkpoint(name, capsys):
    assert run("path", name) == 0
    sizes = {
        file.name: file.stat().st_size for file in Path(capsys.readouterr().out.strip()).iterdir()
    }
    assert sizes["model.safetensors"] < sum(sizes.values()) < 15e6


def test_the_demo_shows_fewer_passes_at_the_same_accuracy(tmp_path):
    assert run("demo", "--prompts", 8, "--seed", 3, "--json", tmp_path / "demo.json") == 0
    written = json.loads((tmp_path / "demo.json").read_bytes())
    rows = {(row["model"], row["decoding"]): row for row in written["rows"]}
    assert written["version"] == 1 and len(rows) == 9
    assert_keeps_fields(written, "1/demo.json")
    for (model, policy), row in rows.items():
        assert row["accuracy"] > 0.85 and row["tokens"] > 8 * 30
        if policy != "fixed":
            assert rows[model, "fixed"]["forward_passes"] > 1.5 * row["forward_passes"]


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
    assert run(*command, "--seed", 1) == 2
    assert "holds a run with another seed" in capsys.readouterr().err


def test_a_sweep_with_seeds_and_then_another_match(tmp_path, monkeypatch, capsys):
    rows = [
        {"question": r["prompt"], "answer": f"So #### {r['answer'].split()[-1]}"} for r in SORTS
    ]
    shuffle = {"question": draw_problems(4)[3].prompt, "answer": "#### 0"}  # seeds vary its text
    task = write_task(tmp_path / "task.jsonl", [*rows[:3], shuffle])
    command = ["eval", "tiny-sdar", "--task", task, "--out", tmp_path, "--temperature", 1]
    command += ["--sweep", "asrd:threshold=0.2,0.9", "--sweep", "threshold:threshold=0.1,0.9"]
    assert run(*command, "--seeds", 2) == 0
    assert "Almost no answer was judged right. The labels mark" in capsys.readouterr().err
    texts = texts_in(tmp_path)
    assert len(texts) == 4 * 2 * 4 and texts[3] != texts[7]

    monkeypatch.setattr(evaluate, "started_engine", None)
    assert run(*command, "--match", "number") == 0
    assert "extracted  '28'\n  expected   '28'" in capsys.readouterr().out
    with (tmp_path / "results.csv").open() as file:
        table = list(csv.DictReader(file))
    assert [(row["decoding"], row["threshold"], row["seeds"]) for row in table] == [
        ("asrd", "0.2", "2"),
        ("asrd", "0.9", "2"),
        ("threshold", "0.1", "2"),
        ("threshold", "0.9", "2"),
    ]
    assert float(table[3]["accuracy"]) > 0.5 and texts_in(tmp_path) == texts
    gain = [
        float(table[1][f"gain_{k}"]) for k in ("interval_low", "over_threshold", "interval_high")
    ]
    assert gain == sorted(gain) and table[1]["options.window"] == "2"


@pytest.fixture
def outside_policy(tmp_path, monkeypatch):
    """Installs `mine`, which takes its speed from a module beside it. Gives a way to edit that."""
    (metadata := tmp_path / "mine-1.2.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: mine\nVersion: 1.2\n")
    (metadata / "entry_points.txt").write_text("[vllm_dllm.policies]\nmine = my_policy:Mine\n")
    (tmp_path / "my_policy.py").write_text("""
from my_speed import TOKENS
from vllm_dllm.policies import Number, Policy, top

class Mine(Policy):
    options = {"share": Number(0.1, 0)}

    def step(self, block, prediction, options):
        count = (TOKENS + options.share).long()
        block.commit(top(prediction.confidence, block.masked, count), prediction.candidate)
""")

    def edit(tokens):
        (tmp_path / "my_speed.py").write_text(f"TOKENS = {tokens}")
        for module in ("my_policy", "my_speed"):  # as in a new process
            sys.modules.pop(module, None)
        registry._installed.cache_clear()

    edit(2)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield edit
    edit(2)


def test_an_edited_policy_runs_again_and_the_results_say_how(
    tmp_path, capsys, monkeypatch, outside_policy
):
    monkeypatch.setenv(registry.FILES_VARIABLE, "{}")
    model = shutil.copytree(checkpoint_path("tiny-llada"), tmp_path / "model")
    command = ["eval", model, "--task", SORT_FILE, "--prompts", 1, "--out", tmp_path / "out"]
    command += ["--decoding", "mine", "--decoding", "asrd-mask:cache=dual", "--max-tokens", 32]
    command += ["--dtype", "float32", "--kv-cache-memory-bytes", 64 << 20]
    assert run(*command, "--baseline", f"{tmp_path}/my_policy.py:Mine:share=2") == 0
    mine, asrd, by_file = rows_in(tmp_path / "out")
    assert (by_file["label"], by_file["forward_passes"]) == ("my_policy.py:Mine:share=2", 8)
    assert "blocks of 32, cache dual" in capsys.readouterr().out
    assert asrd["options"].items() >= {"verify_from": "mask", "cache": "dual", "window": 2}.items()
    assert (mine["vllm_version"], mine["dtype"]) == (version("vllm"), "float32")
    assert mine["device"] == describe_hardware() and mine["policy_package"] == "mine 1.2"
    assert mine["model_revision"].startswith("sha256:")
    # With no cache, each pass computes the whole text again.
    assert mine["forward_passes"] == 16 and mine["rows"] % 16 == 0 and mine["rows"] > 16 * 32
    assert mine["rows_per_token"] == mine["rows"] / mine["tokens"]

    outside_policy(4)
    assert run(*command) == 0
    assert "The policy mine changed" in capsys.readouterr().out
    kept, edited = rows_in(tmp_path / "out")
    assert (kept["label"], kept["seconds"]) == ("asrd-mask:cache=dual", asrd["seconds"])
    assert edited["forward_passes"] == 8


def test_a_released_folder_takes_more_settings_and_drops_none(tmp_path, monkeypatch):
    shutil.copytree(STORED / "1", tmp_path, dirs_exist_ok=True)
    before, command = rows_in(tmp_path), ["eval", "tiny-sdar", "--task", SORT_FILE]
    answer = Generation.answer

    def answer_while_locked(*arguments):
        with (tmp_path / ".lock").open() as lock, pytest.raises(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return answer(*arguments)

    monkeypatch.setattr(Generation, "answer", answer_while_locked)
    assert run(*command, "--decoding", "threshold", "--out", tmp_path) == 0
    monkeypatch.setattr(evaluate, "started_engine", None)
    assert run(*command, "--decoding", "threshold", "--out", tmp_path) == 0
    *kept, added = rows_in(tmp_path)
    assert all(old.items() <= new.items() for old, new in zip(before, kept, strict=True))
    assert (added["label"], added["right"]) == ("threshold", 12)


def test_every_policy_is_the_default_and_is_remembered(tmp_path, monkeypatch, capsys):
    command = ["eval", "tiny-sdar", "--task", SORT_FILE, "--prompts", 3, "--out", tmp_path]
    command += ["--max-tokens", 33]  # two answers end with their 33rd token, and one is longer
    assert run(*command) == 0
    assert "33% of the answers under" in capsys.readouterr().err
    monkeypatch.setattr(evaluate, "started_engine", None)
    assert run(*command, "--match", "contains") == 0
    shown = {row["label"]: row["at_max_tokens"] for row in rows_in(tmp_path)}
    assert shown == dict.fromkeys(["fixed", "threshold", "asrd", "dico", "s2d2"], 1)


def test_an_adapter_and_a_stop_reach_the_answers(tmp_path, capsys):
    config = json.loads((checkpoint_path("tiny-sdar") / "config.json").read_bytes())
    name, width = "base_model.model.model.layers.0.mlp.down_proj", config["intermediate_size"]

    def write_adapter(scale):
        shapes, generator = {"A": (20, width), "B": (config["hidden_size"], 20)}, torch.Generator()
        weights = {
            f"{name}.lora_{part}.weight": scale * torch.randn(shape, generator=generator)
            for part, shape in shapes.items()
        }
        save_file(weights, tmp_path / "adapter_model.safetensors")

    settings = {"r": 20, "lora_alpha": 20, "target_modules": ["down_proj"]}  # above vLLM's 16
    (tmp_path / "adapter_config.json").write_text(json.dumps(settings))
    command = ["eval", "tiny-sdar", "--task", SORT_FILE, "--prompts", 1, "--decoding", "threshold"]
    command += ["--lora", tmp_path, "--stop", ", 4", "--max-tokens", 16]
    write_adapter(1e-4)
    assert run(*command, "--out", tmp_path / "weak") == 0
    assert texts_in(tmp_path / "weak") == ["Sorted: 1, 2, 3"]
    write_adapter(1)
    assert run(*command, "--out", tmp_path / "weak") == 2
    assert "holds a run with another adapter" in capsys.readouterr().err
    assert run(*command, "--out", tmp_path / "strong") == 0
    assert texts_in(tmp_path / "strong") != ["Sorted: 1, 2, 3"]
    assert get_args(MaxLoRARanks) == adapter.RANKS


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--decoding", "asrd:windw=3"], "Unknown option 'windw' for decoding 'asrd'"),
        (["--sweep", "asrd:probe=0,9"], "probe must be a number in [0, 4], not '9'"),
        (["--decoding", "s2d2"], "a bidirectional model has none"),
        (["--task", SORT_FILE, "--max-model-len", 70], "line 1: the prompt's"),
    ],
)
def test_bad_input_is_named(tmp_path, capsys, arguments, complaint):
    assert run("eval", "tiny-llada", "--out", tmp_path, *arguments) == 2
    assert complaint in capsys.readouterr().err


@pytest.mark.no_engine
def test_mistakes_and_rescoring_wait_for_neither_torch_nor_vllm(tmp_path):
    stored = shutil.copytree(STORED / "1", tmp_path / "stored")
    (tmp_path / "task.csv").write_text("input,output\na,b\n")
    mistakes = {
        "eval tiny-sdar --task sorting": "neither a file nor one of all, arithmetic",
        "eval tiny-sdar --task task.csv": "The fields are 'input', 'output'",
        "eval tiny-sdar --task task.csv --prompt-field input": "Choose one with --answer-field",
        "tune tiny-sdar --task task.csv": "Choose one with --prompt-field",
        "eval tiny-sdar --decoding asrd:window": "write 'window' as name=value",
        "eval tiny-sdar --decoding asrd:window=2,3": "which is for --sweep",
        "eval tiny-sdar --max-token 5": "Did you mean --max-tokens?",
        "eval tiny-sdar --system Be brief": "'brief' belongs to no flag",
        "eval tiny-sdar --match numbr": "--match must be exact, contains, number",
        "eval tiny-sdar --seeds 2": "--seeds needs a --temperature",
        "eval tiny-sdar --lora .": "must be a folder with adapter_config.json",
        "tune tiny-sdar --decoding-config absent.json": "cannot read 'absent.json'",
        "eval tiny-sadr": "tiny-sadr is not a folder",
    }
    rescore = f"eval tiny-sdar --task {SORT_FILE} --match number --decoding asrd:window=3 --out"
    script = f"""
import sys
from vllm_dllm.tools.cli.main import main
for command in {list(mistakes)}:
    assert main([*command.split(), "--prompts=2", "--out=out" + command[:4]]) == 2, command
assert main({[*rescore.split(), str(stored)]}) == 0
assert not {{"torch", "vllm"}} & sys.modules.keys()
"""
    ran = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert ran.returncode == 0, ran.stderr.decode()
    lines = ran.stderr.decode().splitlines()[: len(mistakes)]
    for complaint, line in zip(mistakes.values(), lines, strict=True):
        assert complaint in line
    assert (stored / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_the_quick_check_passes_every_flag_of_vllm():
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    flags = [flag for flag in parser._option_string_actions if flag != "--help"]
    assert len(flags) > 100
    check_engine_flags([*flags, "--max_model_len=8", "--hf-overrides.a_b", "-1"], "")


@pytest.mark.parametrize("answers", [True, False])
def test_tune_writes_a_preset_that_the_flag_reads(tmp_path, capsys, answers):
    rows = SORTS if answers else [{"prompt": row["prompt"]} for row in SORTS[:4]]
    task, preset = write_task(tmp_path / "task.jsonl", rows), tmp_path / "preset.json"
    search = ["--trials", 6] if answers else ["--trials", 4, "--policy", "threshold"]
    assert run("tune", "tiny-llada", "--task", task, *search, "--out", preset) == 0
    assert ("accuracy, confirmed" if answers else "agreement, confirmed") in capsys.readouterr().out
    if not answers:
        modes = [
            (t["setting"].get("cache"), t["setting"].get("block_length")) for t in trials_of(preset)
        ]
        assert modes[2:6] == [(None, None), ("prefix", None), ("dual", None), (None, 16)]
    flags = ["--decoding-config", preset, "--decoding", "{}", "--out", tmp_path]
    assert run("eval", "tiny-llada", "--task", SORT_FILE, *flags) == 0
    (row,) = rows_in(tmp_path)
    assert row["tokens_per_pass"] > 3 and row["accuracy"] > 0.9
    assert "decoding" in read_decoding_config(str(preset))
    preset.write_text('{"decoding": "dico"}')
    assert run("eval", "tiny-llada", "--task", SORT_FILE, *flags) == 2
    assert "another decoding_config" in capsys.readouterr().err


def test_tune_searches_a_given_range_and_keeps_a_failed_run(tmp_path, capsys, outside_policy):
    command = ["tune", "tiny-sudoku", "--prompts", 4, "--out", preset := tmp_path / "preset.json"]
    command += ["--policy", "mine:share=40..60,cache=none,block_length=whole,sub_block=64,48"]
    assert run(*command, "--trials", 4) == 1
    trials = trials_of(preset)
    assert not preset.exists() and [t["stage"] for t in trials[:2]] == ["search", "confirmation"]
    searched = [trial for trial in trials[2:] if trial["stage"] == "search"]
    assert len(searched) == 4 and all(40 <= t["setting"]["share"] <= 60 for t in searched)
    for trial in searched:
        is_refused = (trial["fault"] or "").startswith("sub_block must divide")
        assert is_refused == (trial["setting"]["sub_block"] == 48)
    assert any((trial["fault"] or "").startswith("loses") for trial in trials)
    assert f"Searching {command[-1]}" in capsys.readouterr().out
    for kept, old in zip(trials, trials_of(STORED / "1/preset.json"), strict=False):
        assert old.keys() <= kept.keys() and kept["version"] == 1


@pytest.mark.no_engine
def test_a_policy_file_is_checked_and_its_code_has_a_digest(tmp_path, monkeypatch, outside_policy):
    monkeypatch.setenv(registry.FILES_VARIABLE, "{}")
    file = tmp_path / "my_policy.py"
    assert parse_setting(f"{file}:Mine:share=2") == {"decoding": "my_policy.py:Mine", "share": "2"}
    assert space_of(f"{file}:Mine").options == {"share": Range(0, 0.4, 0.1)}
    before = Sources("tiny-sdar").of("my_policy.py:mine")
    outside_policy(4)
    assert Sources("tiny-sdar").of("my_policy.py:mine") != before
    (tmp_path / "broken.py").write_text("1 / 0")
    (tmp_path / "other").mkdir()
    for text, complaint in {
        f"{file}": "name the policy's class",
        f"{file}:Number": "no subclass of Policy named Number",
        f"{tmp_path}/absent.py:Mine": "There is no file",
        f"{tmp_path}/broken.py:Mine": "cannot be loaded: ZeroDivisionError",
        f"{shutil.copy(file, tmp_path / 'other')}:Mine": "Rename one file",
    }.items():
        with pytest.raises(ValueError, match=complaint):
            parse_setting(text)
    # As JSON, which is how a request names a policy, a path is only an unknown name.
    with pytest.raises(ValueError, match="Unknown decoding"):
        check_names([parse_setting(json.dumps({"decoding": f"{tmp_path}/broken.py:Mine"}))])


@pytest.mark.no_engine
def test_what_tune_may_try(outside_policy):
    assert space_of("mine").options == {"share": Range(0, 0.4, 0.1)}
    assert space_of("MINE:Share=1e-3..5").options == {"share": Range(0.001, 5, 0.1)}
    asrd = space_of("asrd-mask:threshold=0.85..0.99,window=3,2").options
    assert (asrd["threshold"], asrd["window"]) == (Range(0.85, 0.99, 0.85), [3, 2])
    assert space_of("fast:refresh_below=0.5..1").options["refresh_below"] == Range(0.5, 1, 0.5)
    assert asrd["verify_from"] == ["mask"] and "probe" not in asrd
    assert space_of("asrd-mask").options["threshold"] == Range(0.1, 0.99, 0.9)
    assert space_of("fast").options["threshold"] == Range(0.1, 0.99, 0.97)
    assert space_of("asrd-mask:threshold=0.8").options["threshold"] == [0.8]
    assert space_of("asrd").options["probe"] == Range(0, 1, 0.2)
    assert not {"probe", "final_check"} & space_of("asrd:verify=false").options.keys()
    assert list(space_of("s2d2:router=always").options) == ["threshold", "router"]
    assert list(space_of("threshold").options) == ["threshold"]
    assert list(space_of("threshold:unmask_rule=factor").options) == ["factor", "unmask_rule"]
    for text, complaint in {
        "asrd:threshold=0.5..2": "threshold must be a number in",
        "asrd:threshold=0.9..0.5": "as LOW..HIGH",
        "asrd:cache=dual..none": "as LOW..HIGH",
        "asrd-mask:probe=0..1": "leave probe with no effect",
        "asrd:windw=1..2": "Unknown option 'windw'",
    }.items():
        with pytest.raises(ValueError, match=complaint):
            space_of(text)


@pytest.mark.no_engine
@pytest.mark.parametrize("name", [*BUILT_IN, *bundled_presets()])
def test_a_search_starts_inside_its_ranges(name):
    ranges = [values for values in space_of(name).options.values() if isinstance(values, Range)]
    assert ranges and all(low <= first <= high for low, high, first in ranges)


@pytest.mark.no_engine
def test_tune_falls_back_on_a_more_accurate_or_a_much_slower_setting():
    def speeds_of(*found):
        trials = [
            Trial({}, Score(10, right, speed, 1, 1.0), *fault) for speed, right, *fault in found
        ]
        return [score.tokens for _, score in finalists(trials)]

    assert speeds_of((20, 10, "too many rows"), (9, 8), (8, 8), (7, 9), (6, 10)) == [9, 7, 6]
    assert speeds_of(*((speed, 10) for speed in range(9, 0, -1))) == [9, 4, 2]


def test_tune_refuses_a_task_on_which_the_baseline_scores_nothing(tmp_path, capsys):
    task = write_task(tmp_path / "task.jsonl", [row | {"answer": "yes"} for row in SORTS[:2]])
    assert run("tune", "tiny-sdar", "--task", task, "--out", tmp_path / "preset.json") == 2
    printed = capsys.readouterr()
    assert "The baseline has 0 of 1 answers right" in printed.err
    assert "text       'Sorted: 1, " in printed.out and "expected   'yes'" in printed.out
    assert not (tmp_path / "preset.json").exists()
