"""The bundled checkpoints, their tasks and their recipe."""

import json
import random

import pytest
from tokenizers import Tokenizer

from tests.engines import Case, engine_on
from training.formats import build_config, build_tokenizer
from training.noise import Noiser
from training.word_tasks import summed_loss
from vllm_dllm.checkpoints import NAMES, checkpoint_path
from vllm_dllm.checkpoints.tasks import Problem, draw_problems
from vllm_dllm.cli.settings import usable_policies
from vllm_dllm.reference.model import DenseModel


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


def test_the_splits_share_no_prompt_and_a_shuffle_has_many_answers():
    train, tune, test = (
        {p.prompt for p in draw_problems(500, s)} for s in ("train", "tune", "test")
    )
    assert not (train & tune or train & test or tune & test)
    shuffle = Problem("shuffle", "", '["Ada", "Ben"]')
    verdicts = map(shuffle.accepts, ['["Ben", "Ada"]', '["Ada", "Ada"]', "Ada Ben"])
    assert list(verdicts) == [True, False, False]


@pytest.mark.parametrize("name", NAMES)
def test_the_engine_gives_the_references_tokens_on_trained_weights(name):
    with engine_on(checkpoint_path(name)) as engine:
        engine.network, tokenizer = (
            DenseModel.load(checkpoint_path(name)),
            engine.llm.get_tokenizer(),
        )
        caches = [{"cache": mode} for mode in ("none", "prefix", "dual")]
        cases = [
            Case(tokenizer.encode(problem.prompt), 64, {"decoding": policy, **cache})
            for policy in usable_policies(engine.defaults)
            for cache in (caches if name == "tiny-llada" else [{}])
            for problem in draw_problems(3)
        ]
        assert engine.tokens(cases) == [engine.reference(case).tokens for case in cases]
