"""What an earlier release stored opens whole. No test here starts an engine."""

import csv
import json
import shutil
import threading

import pytest

from tests.stored import STORED, assert_keeps_fields
from tests.support import ROOT
from vllm_dllm.frontend.settings import check_names, parse_setting
from vllm_dllm.tools.cli import evaluate
from vllm_dllm.tools.cli.comparison import plot, sources
from vllm_dllm.tools.cli.comparison.answer_log import AnswerLog, locked
from vllm_dllm.tools.cli.main import main

SORT_FILE = ROOT / "examples/sort.jsonl"
SAMPLED = ["--prompts=2", "--temperature=1", "--seeds=2"]  # as version 2's sample was made
SWEPT = ["--prompts=4", "--sweep=threshold:threshold=0.1,0.9", "--mean=asrd:window=2,3"]  # and 3's


@pytest.fixture
def same_policies(monkeypatch):
    """The policies' code has changed since the samples were made, which outdates their answers."""
    monkeypatch.setattr(sources, "_policy_digests", lambda name: {})


@pytest.fixture
def rescore(tmp_path, monkeypatch, same_policies):
    monkeypatch.setattr(evaluate, "started_engine", None)
    monkeypatch.setattr(plot, "save_plots", lambda *_: None)
    shutil.copy(STORED / "1/answers.jsonl", tmp_path)

    def run(*flags, setting='{"window": 3.0, "decoding": "ASRD"}'):
        task = [f"--task={SORT_FILE}", f"--decoding={setting}", f"--out={tmp_path}"]
        return main(["eval", "tiny-sdar", *task, *flags])

    return run


def read_json(path):
    return json.loads(path.read_bytes())


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_answers_of_version_1_give_the_results_that_they_gave(tmp_path, rescore):
    assert rescore() == 0
    new, old = read_json(tmp_path / "results.json"), read_json(STORED / "1/results.json")
    assert_keeps_fields(new, "1/results.json")
    assert new["version"] == 1 and old["run"].items() <= new["run"].items()
    for new_row, old_row in zip(new["rows"], old["rows"], strict=True):
        assert old_row.items() <= new_row.items()


def test_version_1_stripped_its_prompts_as_a_template_can(tmp_path, rescore, capsys):
    (task := tmp_path / "task.jsonl").write_text(SORT_FILE.read_text().replace('.", ', '.\\n", '))
    assert rescore(f"--task={task}") == 2
    assert "another set of prompts" in capsys.readouterr().err
    assert rescore(f"--task={task}", "--template={{prompt|trim}}") == 0


def test_answers_of_version_2_give_the_tables_that_they_gave(tmp_path, rescore):
    shutil.copy(STORED / "2/answers.jsonl", tmp_path)
    assert rescore(*SAMPLED) == 0

    def read_table(path):
        return list(csv.DictReader(path.read_text().splitlines()))

    for name, read in (("results.csv", read_table), ("judged.jsonl", read_lines)):
        for new, old in zip(read(tmp_path / name), read(STORED / "1" / name), strict=True):
            assert old.items() <= new.items() and list(old) == list(new)[: len(old)]


def test_answers_of_version_3_give_the_results_that_they_gave(tmp_path, rescore):
    shutil.copy(STORED / "3/answers.jsonl", tmp_path)
    assert rescore(*SWEPT, setting="asrd:window=2") == 0
    sample = "1/results-with-setup.json"
    new, old = read_json(tmp_path / "results.json"), read_json(STORED / sample)
    assert_keeps_fields(new, sample)
    for key in ("rows", "mean_gains"):
        for new_row, old_row in zip(new[key], old[key], strict=True):
            assert old_row.items() <= new_row.items()


def test_likelihoods_of_version_1_are_not_computed_again(tmp_path, rescore, smollm):
    shutil.copy(STORED / "2/answers.jsonl", tmp_path)
    sample, log = STORED / "1/likelihoods.jsonl", tmp_path / "likelihoods.jsonl"
    commit = read_lines(sample)[0]["judge"]["sources"]["hub revision"]
    log.write_text(saved := sample.read_text().replace(commit, smollm.name))  # the hub's latest
    assert rescore(*SAMPLED, "--judge=HuggingFaceTB/SmolLM2-135M-Instruct") == 0
    values = [row["value"] for row in read_json(tmp_path / "results.json")["rows"]]
    assert values == pytest.approx([-0.6702, -0.6702], abs=1e-4) and log.read_text() == saved


def test_any_setting_or_sweep_can_be_the_baseline(tmp_path, rescore):
    passes_and_wrong = iter([(1, 2), (3, 0), (2, 2), (4, 1)])

    def spread_out(batch):
        passes, wrong = next(passes_and_wrong)
        for index, answer in enumerate(batch["answers"]):
            answer |= {"tokens": 12, "forward_passes": passes} | (
                {"text": ""} if index < wrong else {}
            )
        batch["seconds"] = 4 if passes == 3 else passes

    def rows_against(baseline):
        assert rescore("--prompts=4", f"--baseline={baseline}", setting="asrd:window=2") == 0
        return read_json(tmp_path / "results.json")["rows"]

    log_of_version_3(tmp_path, spread_out)
    rows = rows_against("asrd:window=3")
    assert [row["difference"] for row in rows] == [-0.25, 0.25, -0.25, None]
    fastest, between, *curve = rows_against("asrd:window=2,3")
    assert all(row["is_baseline"] for row in curve) and fastest["gain_at_equal_passes"] is None
    # The curve falls from 75% at 3 tokens a pass to 50% at 6, and this has 100% at 4.
    assert between["gain_at_equal_passes"] == pytest.approx(1 / 3)
    assert between["gain_at_equal_seconds"] == pytest.approx(0.25)
    assert between["gain_over_threshold"] is None


def test_the_latex_table_escapes_a_name(tmp_path, rescore, capsys):
    assert rescore("--name", "asrd", "[50%] a_b & \\input{x}\n~", "--name", "dico", "DiCo") == 0
    *_, row, _, _ = (tmp_path / "table.tex").read_text().splitlines()
    name = r"{[}50\%] a\_b \& \textbackslash{}input\{x\} \textasciitilde{} (window=3)"
    assert row.startswith(name + r" & 100.0\% & ")
    assert "fits the --name 'DiCo'" in capsys.readouterr().err


def test_answers_count_only_for_the_weights_that_gave_them(tmp_path):
    (model := tmp_path / "model").mkdir()
    (weights := model / "model.safetensors").write_bytes(b"first")
    header, *batches = read_lines(STORED / "2/answers.jsonl")
    header["run"]["model"] = str(model)
    (path := tmp_path / "answers.jsonl").write_text(
        "".join(json.dumps(line) + "\n" for line in [header, *batches])
    )
    released = AnswerLog(path, header["run"])
    assert "checkpoint" in released.adopted and released.settings
    (model / "trainer_state.json").write_text("{}")
    assert AnswerLog(path, header["run"]).settings == released.settings
    weights.write_bytes(b"other")
    retrained = AnswerLog(path, header["run"])
    assert retrained.settings == [] and retrained.outdated()[0][1] == ["checkpoint"]
    retrained.prepare_to_add([])
    weights.write_bytes(b"first")
    assert AnswerLog(path, header["run"]).settings == released.settings


def log_of_version_3(tmp_path, edit=lambda batch: None, **run):
    header, *batches = read_lines(STORED / "3/answers.jsonl")
    header["run"] |= run
    for batch in batches:
        edit(batch)
    (path := tmp_path / "answers.jsonl").write_text(
        "".join(json.dumps(line) + "\n" for line in [header, *batches])
    )
    return AnswerLog(path, header["run"])


def test_answers_of_a_built_in_policy_that_has_changed_stay_in_the_file_and_do_not_count(tmp_path):
    def as_an_older_asrd(batch):
        batch["sources"] = sources.Sources("tiny-sdar").of(batch["setting"]["decoding"])
        if batch["setting"]["decoding"] == "asrd":
            batch["sources"]["built-in policy asrd"] = "0"

    log = log_of_version_3(tmp_path, as_an_older_asrd)
    assert {setting["decoding"] for setting in log.settings} == {"threshold"}
    assert [changed for _, changed in log.outdated()] == [["built-in policy asrd"]] * 2
    log.prepare_to_add([])
    assert len(read_lines(tmp_path / "answers.jsonl")) == 5


def test_answers_count_only_while_their_setting_means_the_same(tmp_path, same_policies):
    log = log_of_version_3(tmp_path)
    first, second, *_ = log.settings
    (batch,) = log.finished(first, 1)
    log.resolved(first, batch.options | {"an_option_of_a_later_release": 0})
    log.resolved(second, log.finished(second, 1)[0].options | {"factor": 2.0})
    assert (log.count(first), log.count(second)) == (4, 0)


def test_answers_count_only_for_the_hubs_revision_that_gave_them(tmp_path, smollm, same_policies):
    def from_the_hub(commit):
        def edit(batch):
            del batch["sources"]["bundled checkpoint"]
            batch["setup"]["model_revision"] = commit

        return log_of_version_3(tmp_path, edit, model="HuggingFaceTB/SmolLM2-135M-Instruct")

    assert len(from_the_hub(smollm.name).settings) == 4
    older = from_the_hub("0" * 40)
    assert older.settings == [] and older.outdated()[0][1] == ["hub revision"]


def test_a_preset_of_version_1_opens_whole():
    setting = parse_setting(str(STORED / "1/preset.json"))
    check_names([setting])
    assert {"version": 1, **setting} == read_json(STORED / "1/preset.json")


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ('"version": 1', '"version": 9', "has version 9, and this release reads 3"),
        ('"seconds"', '"secs"', "is damaged"),
        ('"seed": 0', '"seed": 1', "holds a run with another seed"),
    ],
)
def test_answers_that_cannot_be_used_are_left_alone(tmp_path, rescore, capsys, old, new, complaint):
    log = tmp_path / "answers.jsonl"
    log.write_text(text := log.read_text().replace(old, new))
    assert rescore() == 2 and complaint in capsys.readouterr().err
    assert log.read_text() == text


def test_a_second_run_waits_and_then_sees_what_the_first_added(tmp_path, rescore, capsys):
    log, said = tmp_path / "answers.jsonl", ""
    with locked(tmp_path):
        (second := threading.Thread(target=rescore)).start()
        while second.is_alive() and "Waiting for another run" not in said:
            second.join(0.01)
            said += capsys.readouterr().err
        added = read_lines(log)[-1] | {"setting": {"decoding": "dico"}}
        log.write_text(log.read_text() + json.dumps(added) + "\n")
    second.join()
    labels = [row["label"] for row in read_json(tmp_path / "results.json")["rows"]]
    assert labels == ["fixed:tokens_per_step=2", "asrd:window=3", "dico"]
