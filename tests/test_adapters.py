"""A LoRA adapter is applied as it was trained, or is refused at no cost to other requests."""

import json

import pytest
import torch
from safetensors.torch import save_file
from vllm.lora.request import LoRARequest

from tests.copies import LLADA
from tests.engines import Case, engine_on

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
    cases = [Case([1, 2, 3], 8, {})]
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
    finally:
        api.post("/v1/unload_lora_adapter", {"lora_name": "fit"})
