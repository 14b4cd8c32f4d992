"""Each published family: at full size on the meta device, and as a small random copy."""

import json
import math
import re
import shutil
from itertools import product

import numpy as np
import openai
import pytest
import torch
from safetensors.torch import save_file
from vllm import EngineArgs, SamplingParams
from vllm.lora.request import LoRARequest
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization import QuantizationConfig, register_quantization_config

import vllm_dllm
from scripts.local_server import local_server
from tests.support import ROOT, copies
from tests.support.copies import (
    DREAM,
    FAST,
    FIRST_PASS,
    IDLM,
    LLADA,
    LLADA2,
    LLADA_MOE,
    NEMOTRON,
    PUBLISHED,
    SDAR,
    SDAR_MOE,
    TIED,
)
from tests.support.engines import Case, engine_on
from tests.support.full_size import loaded_without_data
from vllm_dllm.decoding.defaults import decoding_defaults

ONE_OF_EACH = [LLADA, LLADA_MOE, DREAM, SDAR, SDAR_MOE, LLADA2, TIED]
NEWER = [NEMOTRON, IDLM, copies.DIFFUCODER, copies.TRADO, copies.DREAM_REASONER, copies.ILLADA]
NEWER += [copies.STABLE_DIFFCODER, copies.RND1, copies.MDLM, copies.BD3LM]
SAMPLERS = json.loads((ROOT / "tests/published/samplers/families.json").read_bytes())
LOGPROB_LIMIT = 0.01  # on another kind of CPU, a few random weights may round the other way


def published_names(patterns):
    for pattern in patterns:
        ranges = re.findall(r"([NE])=(\d+)(?:\.\.(\d+))?", pattern)
        for numbers in product(*(range(int(a), int(b or a) + 1) for _, a, b in ranges)):
            name = pattern.split()[0]
            for (letter, _, _), number in zip(ranges, numbers, strict=True):
                name = name.replace(f".{letter}.", f".{number}.")
            yield name


def config_of(folder, **args):
    args = {"additional_config": {"decoding": {}}} | args
    return EngineArgs(model=str(folder), **args).create_engine_config()


@pytest.mark.parametrize("name", [name for name in PUBLISHED if "weights" in PUBLISHED[name]])
def test_our_table_of_shapes_is_the_published_index(name):
    published, shapes = PUBLISHED[name], copies.weight_shapes(PUBLISHED[name]["config"])
    assert set(shapes) == set(published_names(published["weights"]))
    assert len(shapes) == published["tensors"]
    wide = "expert_bias" if name == LLADA2 else "nothing"  # it is stored in float32
    assert (
        sum(math.prod(s) * (4 if wide in n else 2) for n, s in shapes.items()) == published["bytes"]
    )


@pytest.mark.parametrize("name", PUBLISHED)
@pytest.mark.no_engine
def test_the_full_size_model_takes_every_published_weight(name, tmp_path):
    published = PUBLISHED[name]["config"]
    (tmp_path / "config.json").write_text(json.dumps(published))
    copies.write_tokenizer(published["architectures"][0], tmp_path)
    shapes = copies.weight_shapes(published)
    weights = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
    model = loaded_without_data(config_of(tmp_path, dtype="bfloat16"), weights, tmp_path)
    if published.get("tie_word_embeddings"):
        shapes.pop("lm_head.weight", None)  # iLLaDA stores its tied head again
    assert sum(p.numel() for p in model.parameters()) == sum(map(math.prod, shapes.values()))


def gap_to_the_authors(engine, name):
    """The largest difference from a logprob that the authors' own modeling file computed."""
    expected = FIRST_PASS["logprobs"][name]
    whole = len(expected) if engine.defaults.model.bidirectional else None
    block = whole or engine.defaults.resolve({})["block_length"]
    keys = {"decoding": "fixed", "tokens_per_step": block}
    keys |= {"block_length": block, "sub_block": block}
    sampling = {"logprobs": 5, "ignore_eos": True}
    (answer,) = engine.run([Case(FIRST_PASS["prompt"], len(expected), keys, sampling)])
    return largest_gap(answer, expected)


def gap_from_left_to_right(engine, name):
    expected, sampling = FIRST_PASS["left_to_right"][name], {"logprobs": 5, "ignore_eos": True}
    case = Case(FIRST_PASS["prompt"], len(expected), {"decoding": "s2d2"}, sampling)
    return largest_gap(*engine.run([case]), expected)


def largest_gap(answer, expected):
    gaps = [
        abs(ours[int(token)].logprob - logprob) if int(token) in ours else math.inf
        for ours, theirs in zip(answer.logprobs, expected, strict=True)
        for token, logprob in theirs.items()
    ]
    print("Largest gap:", gap := np.max(gaps))  # Python's max would pass over a NaN
    return gap


@pytest.mark.parametrize("name", [*ONE_OF_EACH, FAST])
def test_a_small_copy_matches_its_authors_code_and_the_reference(small_copy, name):
    """The reference reads a config as the engine does, so it cannot show a misreading."""
    with engine_on(small_copy(name)) as engine:
        assert gap_to_the_authors(engine, name) < LOGPROB_LIMIT
        if name in (LLADA_MOE, SDAR_MOE, LLADA2, TIED):  # test_engine.py has the others
            cases = [Case([1, 2, 3], 20, {}), *engine.random_cases(10, seed=8)]
            engine.assert_matches_reference(cases)


@pytest.mark.parametrize("name", NEWER)
def test_a_small_copy_gives_the_logprobs_and_tokens_of_its_authors_code(small_copy, name):
    """Nemotron's copy scales its queries from position 16, so its prompts reach past that."""
    with engine_on(small_copy(name)) as engine:
        if name in (NEMOTRON, IDLM):
            assert gap_from_left_to_right(engine, name) < LOGPROB_LIMIT
        # I-DLM's masks only draft (test_patterns.py), and DreamReasoner's code is not available.
        if name not in (IDLM, copies.DREAM_REASONER):
            assert gap_to_the_authors(engine, name) < LOGPROB_LIMIT
        served = engine.defaults.resolve({})["block_length"]
        runs = [run for run in SAMPLERS["runs"] if run["model"] == name]
        if not engine.defaults.model.bidirectional:
            runs = [run for run in runs if run["keys"].get("block_length", served) == served]
        assert runs or name == copies.DREAM_REASONER
        for run in runs:
            # The authors' samplers fill their last block, and only the first 32 tokens are stored.
            count = 32 if engine.defaults.model.bidirectional else 32 + served
            cases = [Case(p, count, run["keys"], {"ignore_eos": True}) for p in SAMPLERS["prompts"]]
            assert [tokens[:32] for tokens in engine.tokens(cases)] == run["tokens"], run["keys"]
        if name not in (NEMOTRON, IDLM, copies.BD3LM):  # test_patterns.py has those
            engine.assert_matches_reference(engine.random_cases(5, seed=8))

        stop = copies.MASK + 1 if name == copies.DIFFUCODER else copies.END_OF_TURN
        params = SamplingParams(logit_bias={stop: 100}, min_tokens=5)
        (request,) = engine.llm.chat([{"role": "user", "content": "Hi"}], params, use_tqdm=False)
        (answer,) = request.outputs
        assert (answer.finish_reason, len(answer.token_ids)) == ("stop", 6)


def test_a_dream_with_no_biases_loads(small_copy, tmp_path):
    folder = shutil.copytree(small_copy(DREAM), tmp_path / DREAM)
    config = json.loads((folder / "config.json").read_bytes())
    weights = copies.random_weights(config)
    copies.write_weights({n: w * ("bias" not in n) for n, w in weights.items()}, folder)
    case = Case([1, 2, 3], 12, {}, {"ignore_eos": True})
    with engine_on(folder) as engine:
        expected = engine.tokens([case])
    (folder / "config.json").write_text(json.dumps(config | {"attention_bias": False}))
    copies.write_weights({n: w for n, w in weights.items() if "bias" not in n}, folder)
    with engine_on(folder) as engine:
        assert engine.tokens([case]) == expected


@pytest.mark.parametrize("stacked", [False, True])
def test_llada2_loads_as_its_trainer_saves_it(small_copy, tmp_path, stacked):
    folder = shutil.copytree(small_copy(LLADA2), tmp_path / LLADA2)
    config = json.loads((folder / "config.json").read_bytes())
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "llada2_moe_veomni"}))
    weights, experts = copies.random_weights(config), "model.layers.1.mlp.experts"
    for part in ("gate_proj", "up_proj", "down_proj") * stacked:
        each = [weights.pop(f"{experts}.{n}.{part}.weight") for n in range(config["num_experts"])]
        weights[f"{experts}.{part}"] = torch.stack(each)
    copies.write_weights(weights, folder)
    with engine_on(folder) as engine:
        assert gap_to_the_authors(engine, LLADA2) < LOGPROB_LIMIT


def test_dllm_hubs_qwen2_models_are_served(small_copy, tmp_path):
    folder = shutil.copytree(small_copy(DREAM), tmp_path / "Qwen2.5-Coder-diffusion-mdlm-v0.1")
    copies.write_tokenizer("A2DQwen3LMHeadModel", folder)
    config = json.loads((folder / "config.json").read_bytes())
    config |= {"model_type": "a2d-qwen2", "architectures": ["A2DQwen2LMHeadModel"]}
    (folder / "config.json").write_text(json.dumps(config))
    with engine_on(folder) as engine:
        assert engine.defaults.model.bidirectional and not engine.defaults.model.shifted
        engine.assert_matches_reference(engine.random_cases(4, seed=8))


def test_weights_that_predict_from_another_row_than_their_family_stop_the_start(smollm, tmp_path):
    """A causal model predicts a mask from the row before, as I-DLM does, and SDAR does not."""
    folder = shutil.copytree(smollm, tmp_path / "checkpoint-500")
    config = json.loads((folder / "config.json").read_bytes())
    config |= {"model_type": "llama", "architectures": ["StableDiffcoderForCausalLM"]}
    (folder / "config.json").write_text(json.dumps(config | {"mask_token_id": 3}))
    with pytest.raises(ValueError, match="predict it from the row before"), engine_on(folder):
        pass


def test_the_scales_of_a_quantised_cache_are_left_unused(small_copy, tmp_path):
    folder = shutil.copytree(small_copy(SDAR), tmp_path / SDAR)
    config = json.loads((folder / "config.json").read_bytes())
    scheme = {"num_bits": 8, "type": "float", "strategy": "tensor", "symmetric": True}
    quantised = {"quant_method": "compressed-tensors", "format": "dense", "config_groups": {}}
    config["quantization_config"] = quantised | {"kv_cache_scheme": scheme | {"dynamic": False}}
    (folder / "config.json").write_text(json.dumps(config))
    names = (f"model.layers.{n}.self_attn.{x}_scale" for n in range(2) for x in "kv")
    scales = {name: torch.tensor([0.25]) for name in names}
    copies.write_weights(copies.random_weights(config) | scales, folder)
    case = Case([1, 2, 3], 12, {}, {"ignore_eos": True, "logprobs": 0})
    with engine_on(small_copy(SDAR), dtype="bfloat16") as engine:
        (plain,) = engine.run([case])
    with engine_on(folder, dtype="bfloat16") as engine:
        assert engine.run([case])[0].logprobs == plain.logprobs
    with pytest.raises(ValueError, match="Give --dtype bfloat16"):
        config_of(folder, dtype="float32")


def test_the_authors_logprobs_tell_a_wrong_routing_of_experts(small_copy):
    with engine_on(small_copy(LLADA_MOE), hf_overrides={"norm_topk_prob": True}) as engine:
        assert gap_to_the_authors(engine, LLADA_MOE) > 10 * LOGPROB_LIMIT


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_small_copy_chats_in_16_bits_and_stops_at_its_end_of_turn(small_copy, name):
    dtype = ["bfloat16", "float16"][ONE_OF_EACH.index(name) % 2]
    trust = name in (LLADA, LLADA2, DREAM)
    params = SamplingParams(logit_bias={copies.END_OF_TURN: 100}, min_tokens=5)
    with engine_on(small_copy(name), dtype=dtype, trust_remote_code=trust) as engine:
        (request,) = engine.llm.chat([{"role": "user", "content": "Hi"}], params, use_tqdm=False)
    (answer,) = request.outputs
    assert (answer.finish_reason, len(answer.token_ids)) == ("stop", 6)
    assert request.prompt_token_ids[-1] == answer.token_ids[-1] == copies.END_OF_TURN


def test_a_small_copy_serves_with_its_own_defaults(small_copy):
    """The toys' servers cover LLaDA and SDAR, and other tests serve LLaDA2 and Fast-dLLM v2."""
    with local_server(small_copy(DREAM), "--max-model-len=128", "--trust-remote-code") as server:
        reply = openai.OpenAI(base_url=f"{server.url}/v1", api_key="-").chat.completions.create(
            model="model",
            messages=[{"role": "user", "content": "Hi"}],
            logit_bias={copies.END_OF_TURN: 100},
            extra_body={"min_tokens": 5, "return_token_ids": True},
        )
        assert "Diffusion model: family" in server.log.read_text()
    assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("stop", 6)
    assert reply.prompt_token_ids[-1] == reply.choices[0].token_ids[-1] == copies.END_OF_TURN


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (LLADA, {"decoding": "fixed", "tokens_per_step": 1, "block_length": 32}),
        (LLADA_MOE, {"decoding": "fixed", "block_length": 64}),
        (DREAM, {"decoding": "fixed", "order": "entropy", "block_length": 100, "cache": "none"}),
        (SDAR_MOE, {"decoding": "threshold", "threshold": 0.85, "block_length": 4}),
        ("LLaDA2.0-mini", {"threshold": 0.95, "edit_threshold": 1, "block_length": 32}),
        (LLADA2, {"decoding": "threshold", "threshold": 0.7, "edit_threshold": 0.5}),
        (FAST, {"decoding": "threshold", "threshold": 0.9, "sub_block": 8, "block_length": 16}),
    ],
)
def test_a_family_defaults_to_its_authors_decoding(small_copy, name, expected):
    defaults = decoding_defaults(config_of(small_copy(name)))
    assert expected.items() <= defaults.resolve({}, max_tokens=100).items()
    assert defaults.model.mask_id == copies.MASK
    assert defaults.model.end_ids == (copies.END_OF_TEXT, copies.END_OF_TURN)


@pytest.mark.parametrize(
    ("name", "weight", "complaint"),
    [
        (LLADA, "model.transformer.blocks.1.ff_proj.weight", "lacks"),
        (DREAM, "model.layers.0.self_attn.k_proj.bias", "lacks"),
        (LLADA2, "model.layers.1.mlp.experts.5.up_proj.weight", "lacks"),
        (SDAR, "model.layers.0.self_attn.o_proj.bias", "unexpected weight:"),
    ],
)
def test_a_missing_or_unexpected_weight_stops_the_start(
    small_copy, tmp_path, name, weight, complaint
):
    folder = shutil.copytree(small_copy(name), tmp_path / name)
    weights = copies.random_weights(json.loads((folder / "config.json").read_bytes()))
    if weights.pop(weight, None) is None:
        weights[weight] = torch.zeros(128)
    copies.write_weights(weights, folder)
    with pytest.raises(ValueError, match=f"{complaint} {weight}"), engine_on(folder):
        pass


def test_a_missing_mask_token_stops_the_start(small_copy):
    with pytest.raises(ValueError, match=r"No usable mask token.*<\|MASK\|>"):
        config_of(small_copy(SDAR), tokenizer=str(small_copy(LLADA)))


@pytest.mark.parametrize(
    ("args", "complaint"),
    [
        ({"async_scheduling": True, "async_scheduling_depth": 3}, "async scheduling depth"),
        ({"additional_config": {"decoding": {"decoding": "asrd", "probe": 9}}}, "probe must be"),
    ],
)
def test_what_cannot_work_is_refused_at_start(small_copy, args, complaint):
    """test_startup.py has the other refusals."""
    with pytest.raises(ValueError, match=complaint):
        config_of(small_copy(SDAR), **args)


def test_lora_is_chosen_per_request(small_copy, tmp_path):
    folder = small_copy(LLADA)
    weights = copies.random_weights(json.loads((folder / "config.json").read_bytes()))
    generator, adapter = torch.Generator().manual_seed(0), {}
    for module in ("q_proj", "ff_proj", "ff_out"):
        name = f"model.transformer.blocks.1.{module}"
        down, up = (torch.randn(s, generator=generator) / 8 for s in ((8, 128), (128, 8)))
        adapter[f"base_model.model.{name}.lora_A.weight"] = down
        adapter[f"base_model.model.{name}.lora_B.weight"] = up
        weights[f"{name}.weight"] = weights[f"{name}.weight"].float() + up @ down
    merged = shutil.copytree(folder, tmp_path / "merged")
    copies.write_weights(weights, merged)
    save_file(adapter, tmp_path / "adapter_model.safetensors")
    settings = {"r": 8, "lora_alpha": 8, "target_modules": ["q_proj", "ff_proj", "ff_out"]}
    (tmp_path / "adapter_config.json").write_text(json.dumps(settings))

    with engine_on(merged) as engine:
        cases = engine.random_cases(4, seed=10)
        adapted, score = engine.tokens(cases), vllm_dllm.score(engine.llm, "a b", "cd")
    with engine_on(folder, enable_lora=True, max_lora_rank=8) as engine:
        plain = [engine.reference(case).tokens for case in cases]
        chosen = [LoRARequest("adapter", 1, str(tmp_path))] * 4 + [None] * 4
        assert engine.tokens(cases * 2, lora_request=chosen) == adapted + plain
        scores = [vllm_dllm.score(engine.llm, "a b", "cd", lora_request=r) for r in chosen[3:5]]
        assert scores[0] == pytest.approx(score, abs=0.002)
        assert abs(scores[1][0] - score[0]) > 0.002
    assert adapted != plain


def test_quantisation_reaches_the_layers(small_copy):
    class Silenced(UnquantizedLinearMethod):
        def apply(self, layer, x, bias=None):
            return 0 * super().apply(layer, x, bias)

    @register_quantization_config("silenced")
    class Config(QuantizationConfig):
        prefixes = []
        get_name = classmethod(lambda cls: "silenced")
        get_supported_act_dtypes = classmethod(lambda cls: [torch.float32])
        get_min_capability = classmethod(lambda cls: 0)
        get_config_filenames = staticmethod(list)
        from_config = classmethod(lambda cls, config: cls())

        def get_quant_method(self, layer, prefix):
            if isinstance(layer, LinearBase):
                self.prefixes.append(prefix)
                return Silenced()

    with engine_on(small_copy(LLADA), quantization="silenced") as engine:
        # With silent layers, every mask predicts the same token.
        assert len(set(engine.tokens([Case([1, 2, 3], 16, {}, {"ignore_eos": True})])[0])) == 1
    assert len(Config.prefixes) == 2 * 4
