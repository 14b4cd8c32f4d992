"""A LoRA adapter is applied as it was trained, or is refused at no cost to other requests."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file
from vllm.lora.request import LoRARequest

from tests.support.copies import LLADA, NEMOTRON, SDAR
from tests.support.engines import Case, engine_on

QUERY, HEAD = "model.transformer.blocks.1.q_proj", "model.transformer.ff_out"
SQUARE = 128, 128


def write_adapter(folder, layers, **config):
    """`layers` gives the shape of each layer's own weight."""
    generator, tensors = torch.Generator().manual_seed(0), {}
    for layer, (rows, columns) in layers.items():
        for factor, shape in (("A", (8, columns)), ("B", (rows, 8))):
            name = f"base_model.model.{layer}.lora_{factor}.weight"
            tensors[name] = torch.randn(shape, generator=generator) / 4
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"r": 8, "lora_alpha": 8, "target_modules": ["q_proj", "ff_out"]} | config
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return str(folder)


UNFIT = {
    "wrapped": ({f"denoise_model.{QUERY}": SQUARE}, {}, f"such as denoise_model.{QUERY}"),
    "deeper": ({QUERY: SQUARE, QUERY.replace("1", "9"): SQUARE}, {}, "1 of its 2 layers"),
    "head": ({QUERY: SQUARE, HEAD: (288, 128)}, {}, f"targets {HEAD}, .* output head"),
    "embedding": ({"model.transformer.wte": (288, 128)}, {}, "targets model.transformer.wte"),
    "wider": ({QUERY: (256, 256)}, {}, r"this model's layer is \[128, 128\]"),
    "empty": ({}, {}, "names such as model.transformer.blocks.0.q_proj"),
    "rank": ({QUERY: SQUARE}, {"r": 64}, "greater than max_lora_rank"),
}


def test_an_unfit_adapter_fails_its_own_request_and_not_the_engine(small_copy, tmp_path):
    cases = [Case([1, 2, 3], 8, {"order": "left_to_right"}, {"logprobs": 1})]
    with engine_on(small_copy(LLADA), enable_lora=True, max_lora_rank=8) as engine:
        plain = engine.tokens(cases)
        for number, (name, (layers, config, reason)) in enumerate(UNFIT.items(), start=2):
            adapter = LoRARequest(name, number, write_adapter(tmp_path / name, layers, **config))
            with pytest.raises(ValueError, match=reason) as refusal:
                engine.run(cases, lora_request=adapter)
            assert "lm_head" not in str(refusal.value) and "self_attn" not in str(refusal.value)
        with pytest.raises(ValueError, match="No adapter found"):
            engine.run(cases, lora_request=LoRARequest("absent", 20, str(tmp_path / "absent")))

        fit = LoRARequest("fit", 1, write_adapter(tmp_path / "fit", {QUERY: SQUARE}))
        adapted = engine.tokens(cases, lora_request=fit)
        assert adapted != plain == engine.tokens(cases)
        engine.llm.collective_rpc("reload_weights")
        assert engine.tokens(cases * 2, lora_request=[fit, None]) == adapted + plain

        # The folder goes after the request was checked, and the worker has evicted the adapter.
        core, prompt = engine.llm.llm_engine, {"type": "token", "prompt_token_ids": [1, 2, 3]}
        core.add_request("adapted", prompt, cases[0].params(), lora_request=fit)
        core.add_request("plain", prompt, cases[0].params())
        core.step()
        core.remove_lora(fit.lora_int_id)
        (tmp_path / "fit").rename(tmp_path / "moved")
        answers = {}
        while core.has_unfinished_requests():
            answers |= {output.request_id: output.outputs[0] for output in core.step()}
        assert answers["adapted"].finish_reason == "error"
        assert "No adapter found" in answers["adapted"].stop_reason
        assert [list(answers["plain"].token_ids)] == plain
        (tmp_path / "moved").rename(tmp_path / "fit")
        assert engine.tokens(cases, lora_request=fit) == adapted
        engine.assert_idle()


def test_the_pages_of_a_request_that_lost_its_adapter_leave_the_prefix_cache(small_copy, tmp_path):
    """They were offered to it when the request was scheduled, and were never written."""
    case, layer = Case(list(range(40)), 8, {}), "model.layers.1.self_attn.q_proj"
    options = {"enable_lora": True, "max_lora_rank": 8, "block_size": 16, "async_scheduling": True}
    with engine_on(small_copy(SDAR), **options) as engine:
        shape = engine.runner.model.checkpoint_shapes[f"{layer}.weight"]
        fit = LoRARequest("fit", 1, write_adapter(tmp_path / "fit", {layer: shape}))
        core, prompt = engine.llm.llm_engine, {"type": "token", "prompt_token_ids": case.prompt}
        core.add_request("lost", prompt, case.params(), lora_request=fit)
        (tmp_path / "fit").rename(tmp_path / "moved")
        while core.has_unfinished_requests():
            outputs = core.step()
        assert outputs[0].outputs[0].finish_reason == "error"
        (tmp_path / "moved").rename(tmp_path / "fit")
        cached = [engine.requests([case], lora_request=fit)[0].num_cached_tokens for _ in range(2)]
        assert cached == [0, 32]
        engine.assert_idle()


def test_a_new_adapter_at_an_old_path_shares_no_page_with_the_old_one(small_copy, tmp_path):
    case, layer = Case(list(range(40)), 8, {}), "model.layers.0.self_attn.q_proj"
    with engine_on(small_copy(SDAR), enable_lora=True, max_lora_rank=8, block_size=16) as engine:
        shape, cached = engine.runner.model.checkpoint_shapes[f"{layer}.weight"], []
        for number, alpha in enumerate((8, 32), start=1):
            shutil.rmtree(tmp_path / "mine", ignore_errors=True)
            path = write_adapter(tmp_path / "mine", {layer: shape}, lora_alpha=alpha)
            for _ in range(2):
                (request,) = engine.requests([case], lora_request=LoRARequest("mine", number, path))
                cached.append(request.num_cached_tokens)
    assert cached == [0, 32, 0, 32]


def test_an_adapter_that_was_trained_to_draft_changes_no_answer(small_copy, tmp_path):
    layers = {f"encoder.layers.{n}.self_attn.o_proj": (128, 256) for n in range(2)}
    sampling = {"allowed_token_ids": [40, 50, 60], "ignore_eos": True}
    case = Case(list(range(20)), 48, {"decoding": "s2d2"}, sampling)
    with engine_on(small_copy(NEMOTRON), enable_lora=True, max_lora_rank=8) as engine:
        (plain,), answers = engine.run([case]), []
        for number, name in enumerate(("linear_spec_lora", "fine-tune"), start=1):
            path = write_adapter(tmp_path / name, layers, target_modules=["o_proj"])
            answers += engine.run([case], lora_request=LoRARequest("mine", number, path))
    drafting, other = answers
    assert drafting.token_ids == plain.token_ids != other.token_ids
    assert drafting.spec_decode_metrics.drafts != plain.spec_decode_metrics.drafts


def test_the_server_refuses_an_unfit_adapter_with_a_4xx(api, tmp_path):
    if api.name != "tiny-llada":
        pytest.skip("only that server takes adapters")

    def load(name, path):
        return api.post("/v1/load_lora_adapter", {"lora_name": name, "lora_path": path})

    for name in ("wrapped", "head"):
        reply = load(name, write_adapter(tmp_path / name, UNFIT[name][0]))
        assert reply.status_code == 400 and "model.transformer." in reply.json()["error"]["message"]
    assert load("absent", str(tmp_path / "absent")).status_code == 404

    assert load("fit", write_adapter(tmp_path / "fit", {QUERY: SQUARE})).status_code == 200
    try:
        body = {"prompt": "Sort 3 1 2.", "max_tokens": 4, "logprobs": 0, "temperature": 0}
        replies = [api.post("/v1/completions", body | {"model": m}) for m in ("fit", "model")]
        adapted, plain = (reply.json()["choices"][0]["logprobs"] for reply in replies)
        assert adapted != plain

        # The worker holds one adapter, so it would have to read the first one's folder again.
        assert load("next", write_adapter(tmp_path / "next", {QUERY: SQUARE})).status_code == 200
        shutil.rmtree(tmp_path / "fit")
        shutil.rmtree(tmp_path / "next")
        for stream in (False, True):
            gone = api.post("/v1/completions", body | {"model": "fit", "stream": stream})
            assert gone.status_code == 400 and "No adapter found" in gone.text
        assert api.post("/v1/completions", body | {"model": "next"}).status_code == 200
    finally:
        for name in ("fit", "next"):
            api.post("/v1/unload_lora_adapter", {"lora_name": name})
