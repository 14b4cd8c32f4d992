"""With `router=always` and a causal cache, S2D2 is the causal model, however bad its drafts."""

from collections import Counter

import pytest
import torch
from transformers import AutoModelForCausalLM
from vllm import SamplingParams

from scripts.compare_prediction import with_two_edits
from tests.support import copies
from tests.support.engines import Case, engine_on
from tests.support.grammars import COMPACT, DIGIT, PlainGrammar, constrained, record
from tests.support.processes import meanwhile
from vllm_dllm.kernels import statistics

EXACT = {"decoding": "s2d2", "router": "always", "causal_cache": True}
REPLY = record(confidence=DIGIT, explanation={"type": "string"})


def converted(mask_id, block):
    overrides = {"mask_token_id": mask_id, "block_size": block}
    return {"hf_overrides": {"architectures": ["BlockDiffusionForCausalLM"], **overrides}}


def test_greedy_tokens_and_prompt_logprobs_are_those_of_transformers_on_real_weights(smollm):
    questions = ["Why is the sky blue?", "Count to 20."]
    model = AutoModelForCausalLM.from_pretrained(smollm, dtype=torch.float32)
    # Token 16 is <empty_output>.
    with engine_on(smollm, structured_outputs_config=COMPACT, **converted(16, 8)) as engine:
        tokenizer = engine.llm.get_tokenizer()
        turns = [[{"role": "user", "content": question}] for question in questions]
        prompts = tokenizer.apply_chat_template(
            turns, add_generation_prompt=True, return_dict=False
        )
        prompts.append(tokenizer.encode("def fibonacci(n):\n    if n < 2:\n        return n")[:8])

        def continued(prompt, count):
            tokens = model.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)
            return tokens[0, len(prompt) :].tolist()

        theirs = meanwhile(lambda: list(map(continued, prompts, [96, 16, 16])))
        ours = engine.tokens([Case(prompt, 16, EXACT) for prompt in prompts])
        said, *others = theirs()
        edited = with_two_edits(tokenizer.decode(said))
        (long,) = engine.run([Case(prompts[0], 96, EXACT | {"prediction": edited})])
        drafts = engine.tokens([Case(prompts[0], 16, {"decoding": "fixed"})])
        fitted = [Case(prompt, 20, EXACT, constrained({"json": REPLY})) for prompt in prompts[:2]]
        fitted, grammar = engine.tokens(fitted), PlainGrammar(engine, {"json": REPLY})

        text, asked = prompts[0] + ours[0], SamplingParams(max_tokens=1, prompt_logprobs=0)
        (scored,) = engine.llm.generate({"prompt_token_ids": text}, asked, use_tqdm=False)
    assert ours == [said[:16], *others]
    assert drafts[0] != ours[0]
    assert list(long.token_ids) == said
    assert len(said) >= 3 * long.spec_decode_metrics.forward_passes

    for prompt, tokens in zip(prompts, fitted, strict=False):
        with torch.inference_mode():  # if each token is the best, left-to-right decoding agrees
            logits = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 :]
        for index, token in enumerate(tokens):
            allowed = sorted(grammar.next_tokens(tokens[:index]) - {16})
            assert token == allowed[logits[index, allowed].argmax()]

    logprobs = model(torch.tensor([text])).logits[0, :-1].log_softmax(-1)
    for entries, row, token in zip(scored.prompt_logprobs[1:], logprobs, text[1:], strict=True):
        assert entries[token].logprob == pytest.approx(row[token].item(), abs=0.002)


def test_sampled_tokens_have_the_causal_distribution_thanks_to_the_residual(tmp_path, monkeypatch):
    folder = copies.write_causal_copy(tmp_path / "causal")
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    # Temperature 1 over three tokens, for three positions: 27 outcomes.
    prompt, allowed, samples = [9, 8, 7, 6, 5], [40, 50, 60], 1500
    with torch.inference_mode():
        model.lm_head.weight.mul_(0.125)  # a flatter head gives every outcome some weight
        copies.write_weights(model.state_dict(), folder)
        outcomes = torch.cartesian_prod(*[torch.arange(3)] * 3)
        ids = torch.cat([torch.tensor(prompt).expand(27, -1), torch.tensor(allowed)[outcomes]], 1)
        steps = model(ids).logits[:, len(prompt) - 1 : -1, allowed].softmax(-1)
        expected = samples * steps.gather(2, outcomes[..., None]).prod(1)[:, 0]
    assert expected.min() > 0.05

    def chi_squared(engine, keys=EXACT):
        sampling = {"temperature": 1.0, "logit_bias": dict.fromkeys(allowed, 50)}
        cases = [Case(prompt, 3, keys, sampling | {"seed": seed}) for seed in range(samples)]
        seen = Counter(map(tuple, engine.tokens(cases)))
        observed = torch.tensor([seen[tuple(row)] for row in ids[:, len(prompt) :].tolist()])
        return float(((observed - expected) ** 2 / expected).sum())

    critical = 54.05  # 26 degrees of freedom, at p = 0.001
    with engine_on(
        folder, {"trace": False}, max_num_seqs=256, **converted(copies.MASK, 4)
    ) as engine:
        assert chi_squared(engine) < critical
        text = engine.llm.get_tokenizer().decode([50, 40, 60])
        assert chi_squared(engine, EXACT | {"prediction": text, "lookahead": 2}) < critical
        monkeypatch.setattr(statistics, "residual", lambda verifier, drafter: verifier)
        assert chi_squared(engine) > critical


def test_other_backbones_are_refused(small_copy):
    with (
        pytest.raises(ValueError, match="takes llama, qwen2 or qwen3"),
        engine_on(small_copy(copies.SDAR_MOE), **converted(copies.MASK, 4)),
    ):
        pass
