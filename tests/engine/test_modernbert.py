"""ModernBERT: a small random copy under every policy, and the real weights against transformers."""

import json
import re
import shutil
from dataclasses import replace
from pydoc_data.topics import topics

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from vllm import EngineArgs, SamplingParams
from vllm.lora.request import LoRARequest

import vllm_dllm
from tests.support import ROOT
from tests.support.engines import Case, assert_same_steps, engine_on
from tests.support.gpu_twins import gpu_attention
from tests.support.grammars import constrained
from vllm_dllm.decoding.defaults import model_defaults
from vllm_dllm.tools.cli.other_code import check_against_other_code, first_pass

SPECIAL = {"cls": "[CLS]", "sep": "[SEP]", "mask": "[MASK]", "pad": "[PAD]"}
CLS, SEP, MASK, PAD = range(256, 260)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """A row of its sliding layers sees four positions to each side."""
    folder, alphabet = tmp_path_factory.mktemp("encoder"), pre_tokenizers.ByteLevel.alphabet()
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(sorted(alphabet))}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(SPECIAL.values()))
    ends = [("[CLS]", CLS), ("[SEP]", SEP)]
    tokenizer.post_processor = processors.TemplateProcessing("[CLS] $A [SEP]", special_tokens=ends)
    named = {f"{role}_token": token for role, token in SPECIAL.items()}
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **named).save_pretrained(
        folder
    )

    shape = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2}
    ids = {"bos": CLS, "cls": CLS, "eos": SEP, "sep": SEP, "pad": PAD}
    ids = {f"{role}_token_id": token for role, token in ids.items()}
    config = transformers.ModernBertConfig(
        vocab_size=272, num_hidden_layers=3, local_attention=8, **shape, **ids
    )
    torch.manual_seed(0)
    model = transformers.ModernBertForMaskedLM(config).requires_grad_(False)
    for name, weight in model.named_parameters():
        spread = 0.5 if "tok_embeddings" in name else 0.2
        weight.normal_(float(name.endswith("norm.weight")), spread)
    model.save_pretrained(folder)
    return folder


def preempting(engine, cases, steps):
    """Each request is preempted after that many passes. A whole canvas never asks for more pages,
    so a small cache would only make it wait."""
    llm = engine.llm
    for index, case in enumerate(cases):
        prompt = {"type": "token", "prompt_token_ids": case.prompt}
        llm.llm_engine.add_request(str(index), prompt, case.params())
    outputs = [output for _ in range(steps) for output in llm.llm_engine.step()]
    llm.reset_prefix_cache(reset_running_requests=True)
    assert any(request.num_preemptions for request in engine.scheduler.requests.values())
    while llm.llm_engine.has_unfinished_requests():
        outputs += llm.llm_engine.step()
    answers = {output.request_id: output.outputs[0] for output in outputs if output.finished}
    return [answers[str(index)] for index in range(len(cases))]


def test_every_policy_matches_the_reference_on_either_devices_attention(small):
    with engine_on(small) as engine:
        cases = engine.random_cases(12, seed=1)
        cases += engine.with_blanks(engine.random_cases(8, seed=2), seed=2)
        shadows = {"decoding": "asrd", "verify_from": "mask", "streak_from": "commit"}
        cases += [Case([CLS, 5, SEP], 20, shadows | {"lookahead": n}) for n in (0, 3)]
        expected = engine.assert_matches_reference(cases)
        for answer, *rest in zip(preempting(engine, cases, 3), expected, cases, strict=True):
            assert_same_steps(answer, *rest)
        config, model = engine.config.model_config, engine.defaults.model
        passes = [first_pass(engine.llm, "A text that is longer than the window")]
        verdicts = check_against_other_code(config, model, passes, False, None)
        assert verdicts["transformers' backbone"].result == "pass"
        engine.assert_idle()
    with gpu_attention(), engine_on(small, block_size=16) as engine:
        engine.assert_matches_reference(cases[8:], expected[8:])


def test_a_score_closes_the_text_and_an_adapter_applies(small, tmp_path):
    name, generator = "model.layers.1.attn.Wqkv", torch.Generator().manual_seed(0)
    down, up = (torch.randn(shape, generator=generator) / 4 for shape in ((8, 64), (192, 8)))
    adapter = {f"base_model.model.{name}.lora_{k}.weight": w for k, w in zip("AB", (down, up))}  # noqa: B905
    save_file(adapter, tmp_path / "adapter_model.safetensors")
    settings = {"r": 8, "lora_alpha": 8, "target_modules": ["Wqkv"]}
    (tmp_path / "adapter_config.json").write_text(json.dumps(settings))
    model = transformers.ModernBertForMaskedLM.from_pretrained(small).requires_grad_(False)

    with engine_on(small, enable_lora=True, max_lora_rank=8) as engine:
        *prompt, target, _ = engine.llm.get_tokenizer().encode("a long prompt.")
        for lora in (None, LoRARequest("adapter", 1, str(tmp_path))):
            logits = model(torch.tensor([[*prompt, MASK, SEP]])).logits[0, -2]
            (score,) = vllm_dllm.score(engine.llm, "a long prompt", ".", lora_request=lora)
            assert score == pytest.approx(float(logits.log_softmax(0)[target]), abs=0.002)
            model.get_parameter(f"{name}.weight").add_(up @ down)


def test_only_a_chat_model_is_taken_unasked_and_it_stops_at_its_closing_tag(small, tmp_path):
    assert model_defaults(EngineArgs(model=str(small)).create_model_config()) is None
    assert "Denoising" not in EngineArgs(model=str(small)).create_model_config().architecture
    chat = shutil.copytree(small, tmp_path / "tuned")
    template = "{% for m in messages %}{{ m.content }}[/Answer]{% endfor %}"
    (chat / "chat_template.jinja").write_text(template)
    with engine_on(chat, additional_config={}) as engine:
        assert engine.defaults.resolve({})["block_length"] == 32
        assert engine.defaults.model.closing_ids == () and PAD in engine.defaults.model.end_ids
        (answer,) = engine.run([Case([1], 30, {}, constrained({"regex": r"hi\n\[/Answer\]more"}))])
        assert (answer.text, answer.finish_reason) == ("hi", "stop")


def test_a_missing_weight_stops_the_start(small, tmp_path):
    folder = shutil.copytree(small, tmp_path / "broken")
    weights = load_file(folder / "model.safetensors")
    del weights["decoder.bias"]
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(ValueError, match=r"lacks decoder\.bias"), engine_on(folder):
        pass


class TestRealWeights:
    @pytest.fixture(scope="class")
    @classmethod
    def engine(cls, modernbert):
        with engine_on(modernbert, kv_cache_memory_bytes=256 << 20) as engine:
            yield engine

    @staticmethod
    @torch.inference_mode()
    def by_transformers(model, tokenizer, blanks):
        """The first pass's logprobs at the blanks, and the answer at one token a step."""
        mask, end = tokenizer.mask_token_id, tokenizer.sep_token_id
        ids = torch.tensor(
            [tokenizer.cls_token_id, *(mask if t is None else t for t in blanks), end]
        )
        first = None
        while len(open_positions := (ids == mask).nonzero()[:, 0]):
            logprobs = model(ids[None]).logits[0, open_positions].log_softmax(-1)
            first = logprobs if first is None else first
            best, tokens = logprobs.max(-1)
            ids[open_positions[best.argmax()]] = tokens[best.argmax()]
        return first, ids[1:-1].tolist()

    def test_logprobs_and_tokens_are_those_of_transformers(self, engine, modernbert):
        tokenizer, cases = engine.llm.get_tokenizer(), []
        words = [f" {word}" for word in topics["execmodel"].split() if word.isalpha()]
        for length, hidden in ((20, (5, 6, 14)), (140, (9, 70, 71, 135))):  # a row sees 129
            blanks = [1 if at in hidden else word for at, word in enumerate(words[:length])]
            size = len(engine.spelled_out(blanks))
            cases.append(Case([tokenizer.cls_token_id], size, {"blanks": blanks}))
        model = transformers.ModernBertForMaskedLM.from_pretrained(modernbert)
        spelled = [engine.spelled_out(case.keys["blanks"]) for case in cases]
        theirs = [self.by_transformers(model, tokenizer, each) for each in spelled]

        at_once = [
            replace(c, keys=c.keys | {"tokens_per_step": 9}, sampling={"logprobs": 20})
            for c in cases
        ]
        guessing = [replace(case, keys=case.keys | {"lookahead": 2}) for case in cases]
        alone = [engine.run([case])[0] for case in at_once + cases]
        crowd = preempting(engine, at_once + cases + guessing, steps=1)
        for answers in (alone, crowd):
            for answer, blanks, (expected, _) in zip(answers, spelled, theirs, strict=False):
                rows = [row for row, t in zip(answer.logprobs, blanks, strict=True) if t is None]
                for row, own in zip(rows, expected, strict=True):
                    ours = [entry.logprob for entry in row.values()]
                    assert ours == pytest.approx(own[list(row)].tolist(), abs=0.002)
            tokens = [list(answer.token_ids) for answer in answers[2:]]
            assert tokens == [expected for _, expected in theirs] * (len(tokens) // 2)
        assert crowd[-1].spec_decode_metrics.accepted_guesses

    def test_the_readmes_sentence(self, engine):
        readme = (ROOT / "README.md").read_text()
        body = json.loads(re.search(r"--json '(.*?)'", readme, re.DOTALL)[1])
        params = SamplingParams(temperature=0, extra_args=body["vllm_xargs"])
        (request,) = engine.llm.generate(body["prompt"], params, use_tqdm=False)
        assert body["prompt"] + request.outputs[0].text in readme.replace("**", "")
