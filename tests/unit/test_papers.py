"""The papers' scripts. They need real weights and a GPU, so a scripted model answers here."""

import argparse
import json
import os
import shlex
import subprocess
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import datasets
import evaluate
import lm_eval
import nltk
import pytest
from lm_eval.api.model import LM
from lm_eval.tasks import TaskManager
from lm_eval.utils import simple_parse_args_string

from tests.support import ROOT

PAPERS = ROOT / "examples/papers"
SMALL_COPIES = {
    "GSAI-ML/LLaDA-8B-Instruct": "LLaDA-1.5",
    "Dream-org/Dream-v0-Instruct-7B": "Dream-v0-Instruct-7B",
    "JetLM/SDAR-8B-Chat": "SDAR-4B-Chat",
}

ADD = "def add(a, b):\n    return a + b"
SUM = {"question": "Ann has 9 pens and buys 3. How many now?", "answer": "9 + 3 = 12\n#### 12"}
ROWS = {
    "openai/gsm8k": SUM,
    "HuggingFaceH4/MATH-500": {"problem": "Find $9 + 3$.", "solution": r"It is $\boxed{12}$."},
    "google-research-datasets/mbpp": {
        "text": "Write a function to add two numbers.",
        "code": ADD,
        "test_setup_code": "",
        "test_list": [f"assert add({n}, 3) == {n + 3}" for n in range(3)],
    },
    "openai/openai_humaneval": {
        "prompt": 'def add(a, b):\n    """Add them."""\n',
        "canonical_solution": "    return a + b",
        "entry_point": "add",
        "test": "def check(candidate):\n    assert candidate(9, 3) == 12",
    },
    "google/IFEval": {
        "key": 0,
        "prompt": "Greet me with no commas.",
        "instruction_id_list": ["punctuation:no_comma"],
        "kwargs": [{}],
    },
}
# For each task, a right answer in the form that its prompt leads to, and an edit that spoils it.
ANSWERS = {
    "gsm8k": (" She has 9 + 3 = 12 pens.\n#### 12\n\nQuestion: 5", "12", "13"),
    "minerva_math500": (
        "So $\\boxed{12}$.\nFinal Answer: The final answer is $12$. I hope it is correct.",
        "12",
        "13",
    ),
    "mbpp": (f"{ADD}\n[DONE]\n\nYou are", "+", "-"),
    "humaneval": ("    return a + b\n\nprint(add(", "+", "-"),
    "s2d2_gsm8k": ("She has $\\boxed{12}$ pens, since she bought 3.", "12", "13"),
    "s2d2_mbpp": (f"Here it is:\n```python\n{ADD}\n```\nIt adds.", "+", "-"),
    "s2d2_humaneval": (f"Here it is:\n\n{ADD}\n\nIt adds.", "+", "-"),
    "ifeval": ("Hello there.", " ", ", "),
}


@cache
def commands(script):
    environment = os.environ | {"DRY_RUN": "1"}
    printed = subprocess.check_output(["bash", PAPERS / f"{script}.sh"], env=environment, text=True)
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--model_args", type=json.loads)
    parser.add_argument("--tasks")
    parser.add_argument("--num_fewshot", type=int)
    parser.add_argument("--gen_kwargs", type=simple_parse_args_string)
    parser.add_argument("--apply_chat_template", action="store_true")
    parser.add_argument("--fewshot_as_multiturn", type=json.loads, default=True)
    return [parser.parse_known_args(shlex.split(line))[0] for line in printed.splitlines()]


def chat_format(model, messages, add_generation_prompt=True):
    """The turns as the family's chat template writes them."""
    if "LLaDA" in model:  # it opens the assistant's turn whether or not it is asked to
        turn = "<|start_header_id|>{role}<|end_header_id|>\n\n{content}<|eot_id|>"
        turns = [turn.format(role=m["role"], content=m["content"].strip()) for m in messages]
        opening = "<|start_header_id|>assistant<|end_header_id|>\n\n"
        return "".join(["<|startoftext|>", *turns, opening])
    if "Dream" in model and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": "You are a helpful assistant."}, *messages]
    text = "".join("<|im_start|>{role}\n{content}<|im_end|>\n".format(**m) for m in messages)
    if add_generation_prompt:
        return text + "<|im_start|>assistant\n"
    return text.removesuffix("<|im_end|>\n")


class ScriptedModel(LM):
    """Answers the first of two questions rightly and the second wrongly."""

    tokenizer_name = "scripted"
    loglikelihood = loglikelihood_rolling = None

    def __init__(self, model, task):
        super().__init__()
        right, old, new = ANSWERS[task]
        self.model, self.answers = model, [right, right.replace(old, new)]

    def apply_chat_template(self, chat_history, add_generation_prompt=True):
        return chat_format(self.model, chat_history, add_generation_prompt)

    def generate_until(self, requests):
        self.prompt, self.options = requests[0].args
        answers = self.answers
        for stop in self.options["until"]:
            answers = [answer.partition(stop)[0] for answer in answers]
        return answers


def execute(references, predictions, k):
    """Stands for the `code_eval` metric, which the harness would download."""
    try:
        exec(f"{predictions[0][0]}\n{references[0]}", {})
    except (AssertionError, NameError, SyntaxError):
        return {"pass@1": 0.0}, None
    return {"pass@1": 1.0}, None


@pytest.fixture(scope="module")
def harness():
    """Runs a command's task in lm-evaluation-harness, on two rows. Nothing is downloaded."""

    def load_dataset(path, **_):
        splits = {"test": 2, "train": 4 if path == "openai/gsm8k" else 2}
        rows = {split: datasets.Dataset.from_list([ROWS[path]] * n) for split, n in splits.items()}
        return datasets.DatasetDict(rows)

    # Indexing every task of the harness takes many seconds.
    theirs = "gsm8k", "minerva_math", "mbpp", "humaneval", "ifeval"
    folders = [PAPERS / "tasks", *(Path(lm_eval.tasks.__file__).with_name(t) for t in theirs)]
    tasks = TaskManager(include_path=list(map(str, folders)), include_defaults=False)

    def run(command, **changes):
        options = vars(command) | changes
        task = options.pop("tasks")
        model = ScriptedModel(options.pop("model_args")["pretrained"], task)
        options["fewshot_as_multiturn"] &= options["apply_chat_template"]
        options |= {"task_manager": tasks, "confirm_run_unsafe_code": True, "bootstrap_iters": 0}
        return model, lm_eval.simple_evaluate(model, tasks=[task], **options)["samples"][task]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(datasets, "load_dataset", load_dataset)
        patch.setattr(evaluate, "load", lambda _: SimpleNamespace(compute=execute))
        patch.setattr(nltk, "download", lambda _: None)
        # A description of the machine, which takes seconds for each run.
        patch.setattr("lm_eval.evaluator.add_env_info", lambda _: None)
        yield run


def cells(*scripts):
    found = {(c.model_args["pretrained"], c.tasks): c for s in scripts for c in commands(s)}
    return [pytest.param(command, id="-".join(key)) for key, command in found.items()]


@pytest.mark.parametrize("command", cells("asrd", "dico", "s2d2"))
def test_a_right_answer_scores_one_and_a_wrong_one_nothing(harness, command):
    model, samples = harness(command)
    for sample in samples:
        for metric in sample["metrics"]:
            score = sample[metric][0] if isinstance(sample[metric], list) else sample[metric]
            assert score == (sample["doc_id"] == 0), (sample["filter"], metric)
    assert len(samples) >= 2
    # No task begins the assistant's turn for it, which the families' templates treat unalike.
    assert model.prompt.endswith(("assistant\n", "assistant<|end_header_id|>\n\n", '"""\n'))


@pytest.mark.parametrize("command", cells("dico"))
def test_dicos_prompt_is_the_plain_task_in_one_user_turn(harness, command):
    model, plain = harness(command)[0], harness(command, apply_chat_template=False)[0].prompt
    in_one_turn = chat_format(model.model, [{"role": "user", "content": plain}])
    assert model.prompt == (plain if command.tasks == "humaneval" else in_one_turn)
    assert (model.options["max_gen_toks"], model.options["temperature"]) == (256, 0)


def test_s2d2s_prompts_ask_for_what_is_extracted(harness):
    gsm8k, mbpp, humaneval, _ = (harness(command)[0] for command in commands("s2d2")[:4])
    assert f"within \\boxed{{}}.\n\nQuestion: {SUM['question']}<|im_end|>" in gsm8k.prompt
    assert "tests:\nassert add(0, 3) == 3\nassert add(1, 3) == 4\n" in mbpp.prompt
    assert all(m.prompt.startswith("<|im_start|>system\nYou are") for m in (mbpp, humaneval))
    lengths = [(m.options["max_gen_toks"], m.options["temperature"]) for m in (gsm8k, mbpp)]
    assert lengths == [(256, 1), (512, 1)]


@pytest.mark.parametrize("script", ["asrd", "dico", "s2d2"])
def test_a_papers_commands_name_valid_settings(script, small_copy, baselines):
    from vllm import EngineArgs

    from vllm_dllm.decoding.defaults import decoding_defaults

    models = {json.dumps(command.model_args): command.model_args for command in commands(script)}
    assert len(models) >= 5
    for model in models.values():
        folder = small_copy(SMALL_COPIES[model["pretrained"]])
        args = EngineArgs(model=str(folder), additional_config=model["additional_config"])
        keys = model["additional_config"]["decoding"]
        assert keys.items() <= decoding_defaults(args.create_engine_config()).resolve({}).items()
