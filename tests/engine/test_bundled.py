"""The bundled checkpoints, their tasks and their recipe."""

import json
import random
import re

import pytest
import torch
from tokenizers import Tokenizer

from tests.support.engines import Case, engine_on
from training import sudoku
from training.formats import build_config, build_tokenizer
from training.noise import Noiser
from training.word_tasks import summed_loss
from vllm_dllm.checkpoints import ALL_NAMES, NAMES, checkpoint_path
from vllm_dllm.checkpoints.tasks import Problem, draw_problem, draw_problems, tasks_of
from vllm_dllm.frontend.settings import usable_policies
from vllm_dllm.reference.model import DenseModel
from vllm_dllm.tools.cli.answers import Generation
from vllm_dllm.tools.engine import running_engine


@pytest.mark.no_engine
@pytest.mark.parametrize("name", NAMES)
def test_the_recipe_is_that_of_the_checkpoint(name):
    family, folder = name.removeprefix("tiny-"), checkpoint_path(name)
    tokenizer = build_tokenizer(family, draw_problems(4000, "train"))
    assert tokenizer.get_vocab() == Tokenizer.from_file(str(folder / "tokenizer.json")).get_vocab()
    config = build_config(family, tokenizer)
    assert config == json.loads((folder / "config.json").read_bytes())
    problems = draw_problems(16)
    assert all(29 <= len(tokenizer.encode(problem.answer).ids) < 64 for problem in problems)
    examples = list(map(Noiser(family, tokenizer, random.Random(0)).example, problems))
    assert 10 * summed_loss(DenseModel.load(folder), examples) < summed_loss(
        DenseModel(config), examples
    )


@pytest.mark.no_engine
def test_the_splits_share_no_prompt_and_a_shuffle_has_many_answers():
    train, tune, test = (
        {p.prompt for p in draw_problems(500, s)} for s in ("train", "tune", "test")
    )
    assert not (train & tune or train & test or tune & test)
    shuffle = Problem("shuffle", "", '["Ada", "Ben"]')
    verdicts = map(shuffle.accepts, ['["Ben", "Ada"]', '["Ada", "Ada"]', "Ada Ben"])
    assert list(verdicts) == [True, False, False]


@pytest.mark.no_engine
def test_a_sudoku_is_judged_by_its_rules():
    solution = "A 1 2 3 4 5 6 B 4 5 6 1 2 3 C 2 3 1 5 6 4 D 5 6 4 2 3 1 E 3 1 2 6 4 5 F 6 4 5 3 1 2"
    puzzle = Problem("sudoku", solution.replace("5", "_").replace("6", "_"), solution)
    assert puzzle.accepts(solution) and puzzle.accepts(
        solution.translate(str.maketrans("56", "65"))
    )
    wrong = [
        solution.translate(str.maketrans("12", "21")),  # a valid grid that changes the clues
        solution.replace("A 1 2 3 4 5 6", "A 1 2 3 4 6 5"),  # a clash in two columns
        solution.replace("B", "C"),
        solution[:-2],
        puzzle.prompt,
    ]
    assert not any(map(puzzle.accepts, wrong))
    # Its rows and columns are right, and only its boxes are not.
    latin = " ".join(
        f"{row} {' '.join(('123456' * 2)[i : i + 6])}" for i, row in enumerate("ABCDEF")
    )
    assert not Problem("sudoku", re.sub(r"\d", "_", latin), solution).accepts(latin)
    assert all(p.accepts(p.answer) for p in sudoku.draw(50, "test", random.Random(0)))


@pytest.mark.no_engine
def test_the_sudoku_recipe_resumes_exactly_and_is_that_of_the_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(sudoku, "BATCH", 2)
    sudoku.train(2, 0, tmp_path / "whole", tmp_path / "whole.pt")
    for steps in (1, 2):
        sudoku.train(steps, 0, tmp_path / "resumed", tmp_path / "resumed.pt")
    whole, resumed = (DenseModel.load(tmp_path / run) for run in ("whole", "resumed"))
    torch.testing.assert_close(whole.state_dict(), resumed.state_dict())

    folder = checkpoint_path("tiny-sudoku")
    trained, tokenizer = (
        DenseModel.load(folder),
        Tokenizer.from_file(str(folder / "tokenizer.json")),
    )
    assert trained.config == whole.config
    vocab = Tokenizer.from_file(str(tmp_path / "whole/tokenizer.json")).get_vocab()
    assert tokenizer.get_vocab() == vocab
    assert sudoku.accuracy(trained, tokenizer, sudoku.draw(10, "test", random.Random(0))) >= 0.6


@pytest.mark.parametrize("name", ALL_NAMES)
def test_the_engine_gives_the_references_tokens_on_trained_weights(name):
    with engine_on(checkpoint_path(name)) as engine:
        engine.network, tokenizer = (
            DenseModel.load(checkpoint_path(name)),
            engine.llm.get_tokenizer(),
        )
        caches = [{"cache": mode} for mode in ("none", "prefix", "dual")]
        rng = random.Random(0)
        problems = [draw_problem(task, "test", rng) for task in tasks_of(name)[:3]]
        cases = [
            Case(tokenizer.encode(problem.prompt), 64, {"decoding": policy, **cache})
            for policy in usable_policies(engine.defaults)
            for cache in (caches if engine.defaults.model.bidirectional else [{}])
            for problem in problems
        ]
        references = engine.references(cases)
        assert engine.tokens(cases) == [decoded.tokens for decoded in references()]


def test_committing_many_sudoku_digits_at_once_costs_accuracy():
    problems = sudoku.draw(24, "test", random.Random(0))
    with running_engine("tiny-sudoku", {"block_length": "whole", "cache": "none"}) as llm:

        def solved(threshold):
            setting = {"decoding": "threshold", "threshold": threshold}
            answers, _ = Generation(43).answer(llm, [p.prompt for p in problems], setting)
            return sum(p.accepts(a.text) for p, a in zip(problems, answers, strict=True))

        assert solved(0.99) >= 16 and solved(0.5) <= 6
