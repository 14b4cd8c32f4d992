"""`--blanks` and `--judge`, with a tiny random causal model as the judge."""

import json
import shutil

import pytest
import torch
from transformers import AutoTokenizer, BertConfig, BertLMHeadModel, GPT2Config, GPT2LMHeadModel

from tests.stored import STORED
from tests.tools.test_commands import SORT_FILE, SORTS, rows_in, run, trials_of
from vllm_dllm.checkpoints import checkpoint_path
from vllm_dllm.tools.cli import evaluate
from vllm_dllm.tools.cli.comparison import plot, sources
from vllm_dllm.tools.cli.judging.causal import CausalModel
from vllm_dllm.tools.cli.judging.likelihood_log import LikelihoodLog

TOKENIZER = AutoTokenizer.from_pretrained(checkpoint_path("tiny-llada"))


@pytest.fixture(autouse=True)
def no_figure(monkeypatch):
    monkeypatch.setattr(plot, "save_plots", lambda *_: None)


@pytest.fixture
def text(tmp_path):
    (path := tmp_path / "text.txt").write_text("\n".join(row["answer"] for row in SORTS))
    return path


def saved(network, folder):
    network.save_pretrained(folder)
    TOKENIZER.save_pretrained(folder)
    return folder


def network(context=256):
    torch.manual_seed(0)
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": context}
    return GPT2LMHeadModel(
        GPT2Config(vocab_size=len(TOKENIZER), initializer_range=0.3, **sizes)
    ).eval()


@pytest.fixture
def judge(tmp_path):
    return saved(network(), tmp_path / "judge")


def mean_log_likelihood(given, scored):
    """By the loss that `transformers` computes, for one text with no padding."""
    tokens, labels = torch.tensor([given + scored]), torch.tensor([[-100] * len(given) + scored])
    return -network()(tokens, labels=labels).loss.item()


def judged_in(folder):
    return list(map(json.loads, (folder / "judged.jsonl").read_text().splitlines()))


def test_eval_fills_blanks_and_judges_each_text_once(tmp_path, text, judge, monkeypatch, capsys):
    command = ["eval", "tiny-llada", "--task", text, "--blanks", 0.4, "--passage-tokens", 24]
    command += ["--prompts", 6, "--out", tmp_path, "--sweep", "threshold:threshold=0,0.99"]
    command += ["--mean", "fixed:tokens_per_step=1,2"]
    assert run(*command) == 0
    printed, restored = capsys.readouterr(), judged_in(tmp_path)
    assert "cut off" not in printed.err
    assert all(line["right"] == (line["text"] == line["expected"]) for line in restored)
    *_, one_a_step, _ = rows_in(tmp_path)
    assert one_a_step["tokens_per_pass"] == 1 and f"blanked {one_a_step['tokens']} " in printed.out

    monkeypatch.setattr(evaluate, "started_engine", None)
    assert run(*command, "--judge", judge) == 0
    assert "nats over threshold" in capsys.readouterr().out

    def log_likelihood(passage):
        tokens = TOKENIZER.encode(passage)
        start = TOKENIZER.bos_token_id or TOKENIZER.eos_token_id
        return len(tokens) * mean_log_likelihood([start], tokens)

    wanted = [log_likelihood(line["text"]) - log_likelihood(line["expected"]) for line in restored]
    assert any(wanted)
    assert [line["value"] for line in judged_in(tmp_path)] == pytest.approx(wanted, abs=1e-3)
    *_, row, _ = rows = rows_in(tmp_path)
    assert row["value"] == pytest.approx(sum(wanted[12:18]) / 6, abs=1e-3)
    assert row["seconds"] == one_a_step["seconds"] and row["gain_at_equal_passes"] is not None
    assert row["accuracy"] is row["gain_over_threshold"] is None

    monkeypatch.setattr(CausalModel, "log_likelihoods", None)
    assert run(*command, "--judge", judge) == 0 and rows_in(tmp_path) == rows
    assert run(*command, "--blanks", 0.5) == 2
    assert "another set of prompts" in capsys.readouterr().err


def test_tune_counts_its_loss_in_nats(tmp_path, text, judge, capsys):
    command = ["tune", "tiny-llada", "--task", text, "--blanks", 0.4, "--passage-tokens", 24]
    command += ["--prompts", 6, "--judge", judge, "--policy", "threshold:threshold=0..0.5"]
    preset = tmp_path / "preset.json"
    assert run(*command, "--trials", 3, "--max-loss", 100, "--out", preset) == 0
    assert "Tuned on 3 prompts, and confirmed on 3 others" in capsys.readouterr().out
    baseline, *_, winner = trials_of(preset)
    assert (baseline["unit"], baseline["accuracy"]) == ("nats", None)
    assert winner["tokens_per_pass"] > baseline["tokens_per_pass"] == 1
    assert winner["setting"].items() <= json.loads(preset.read_bytes()).items()


@pytest.fixture
def rejudge(tmp_path, monkeypatch):
    """Scores the answers that an earlier release saved."""
    monkeypatch.setattr(evaluate, "started_engine", None)
    monkeypatch.setattr(sources, "_policy_digests", lambda name: {})
    shutil.copy(STORED / "1/answers.jsonl", tmp_path)
    command = ["eval", "tiny-sdar", "--task", SORT_FILE, "--decoding", "asrd:window=3"]
    return lambda *flags: run(*command, "--out", tmp_path, *flags)


@pytest.mark.no_engine
def test_an_answer_to_a_prompt_is_judged_per_token_with_its_end(tmp_path, judge, rejudge):
    (task := tmp_path / "task.jsonl").write_text(
        "".join(json.dumps({"prompt": row["prompt"]}) + "\n" for row in SORTS)
    )
    assert rejudge("--judge", judge, "--task", task) == 0
    for line in judged_in(tmp_path):
        turns = [{"role": "user", "content": SORTS[line["prompt"]]["prompt"]}]
        prompt = TOKENIZER.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
        answer = [*TOKENIZER.encode(line["text"]), TOKENIZER.eos_token_id]
        wanted = mean_log_likelihood(TOKENIZER.encode(prompt), answer)
        assert line["value"] == pytest.approx(wanted, abs=1e-4)


@pytest.mark.no_engine
def test_a_wrong_judge_or_flag_is_named(tmp_path, text, judge, rejudge, capsys):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    bert = BertLMHeadModel(BertConfig(vocab_size=len(TOKENIZER), initializer_range=0.5, **sizes))
    short, blanks = saved(network(20), tmp_path / "short"), ["--blanks", 0.4, "--task", text]
    for complaint, flags in {
        "tiny-sdar is a diffusion model": ["--judge", "tiny-sdar"],
        "is LLaDAModelLM": ["--judge", checkpoint_path("tiny-llada")],
        "whose tokens see later ones": ["--judge", saved(bert, tmp_path / "bert")],
        "line 1: the prompt with --max-tokens has": ["--judge", short],
        "passage 1: the text has": ["--judge", short, *blanks, "--out", tmp_path / "new"],
        "give only one": ["--judge", judge, "--match", "number"],
        "--stop does not go with --blanks": [*blanks, "--stop", "."],
        "--blanks needs a text file": ["--blanks", 0.4, "--task", "sort"],
        "--passage-tokens needs --blanks": ["--passage-tokens", 8],
    }.items():
        assert rejudge(*flags) == 2 and complaint in capsys.readouterr().err


@pytest.mark.no_engine
def test_likelihoods_outlast_an_interruption_and_count_only_for_their_judge(tmp_path):
    path, first, second = tmp_path / "log", ((1,), (2, 3)), ((1, 2), (3,))
    LikelihoodLog(path, {"model": "a"}).add([first], [-1.5])
    path.write_text(path.read_text() + '{"version": 1, "jud')
    LikelihoodLog(path, {"model": "b"}).add([second], [-2.5])
    log = LikelihoodLog(path, {"model": "a"})
    assert log[first] == -1.5 and second not in log
    path.write_text(path.read_text().replace('"version": 1', '"version": 2'))
    with pytest.raises(ValueError, match="has version 2, and this release reads 1"):
        LikelihoodLog(path, {"model": "a"})
