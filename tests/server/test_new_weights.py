"""New weights in a running engine, with requests in flight."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm.distributed.weight_transfer.sparse_disk_engine import save_sparse_patches
from vllm.distributed.weight_transfer.sparse_nccl_engine import SparseWeightPatch
from vllm.sampling_params import RequestOutputKind

import vllm_dllm
from examples.reinforcement_learning import replay
from tests.support import copies
from tests.support.copies import LLADA, SDAR
from tests.support.engines import Case, engine_on
from tests.support.recorded import recorded_engine_on
from tests.support.servers import SORT
from vllm_dllm.checkpoints import checkpoint_path
from vllm_dllm.reference.transformers_model import load_backbone

CONVERTED = {"architectures": ["BlockDiffusionForCausalLM"], "mask_token_id": 16, "block_size": 8}


def reload(engine, folder):
    engine.llm.collective_rpc("reload_weights", kwargs={"weights_path": str(folder)})


def logprobs_of(answer):
    return torch.tensor([row[t].logprob for t, row in zip(answer.token_ids, answer.logprobs)])  # noqa: B905


@pytest.fixture(scope="module")
def versions(smollm, tmp_path_factory):
    """A is SmolLM2's first layer and tied head, all large enough to be packed. B differs in all."""
    weights = load_file(smollm / "model.safetensors")
    first = {n: w for n, w in weights.items() if "layers" not in n or "layers.0." in n}
    config = json.loads((smollm / "config.json").read_bytes()) | {"num_hidden_layers": 1}
    folders = []
    for version in (first, {name: weight.roll(1, 0) for name, weight in first.items()}):
        folders.append(folder := tmp_path_factory.mktemp("smollm"))
        save_file(version, folder / "model.safetensors", metadata={"format": "pt"})
        (folder / "config.json").write_text(json.dumps(config))
        for file in smollm.glob("tokenizer*.json"):
            shutil.copy(file, folder)
    return folders


def assert_made_by(folder, engine, case):
    """The prompt fills several pages, which an earlier run left in the prefix cache."""
    (answer,) = engine.run([case])
    model = engine.defaults.model
    shape = model.mask_id, model.tokenizer_size, 8, True, True
    expected = replay(load_backbone(folder), case.prompt, answer, *shape)
    torch.testing.assert_close(logprobs_of(answer), expected, atol=2e-3, rtol=0)
    return list(answer.token_ids)


PAGES = Case(
    list(range(100, 140)),
    8,
    {"decoding": "fixed", "tokens_per_step": 4},
    {"logprobs": 0, "ignore_eos": True},
)


def test_packed_weights_go_from_a_to_b_and_back(versions, tmp_path):
    a, b = versions
    with engine_on(a, hf_overrides=CONVERTED, block_size=16) as engine:
        first = assert_made_by(a, engine, PAGES)
        assert engine.requests([PAGES])[0].num_cached_tokens > 0
        reload(engine, b)
        assert assert_made_by(b, engine, PAGES) != first
        assert engine.runner.model.model.layers[0].mlp.down_proj.weight.numel() == 0

        # A wrong folder is refused before any weight changes.
        save_file({"model.norm.weight": torch.ones(576)}, tmp_path / "model.safetensors")
        with pytest.raises(ValueError, match=r"lacks model\.embed_tokens"):
            reload(engine, tmp_path)
        save_file({"model.norm.weight": torch.ones(8)}, tmp_path / "model.safetensors")
        with pytest.raises(ValueError, match=r"model\.norm\.weight has the shape"):
            reload(engine, tmp_path)
        with pytest.raises(ValueError, match="not a folder"):
            reload(engine, tmp_path / "absent")
        assert engine.config.model_config.model == str(b)

        reload(engine, a)
        assert engine.tokens([PAGES]) == [first]


def test_weight_transfer_reaches_packed_weights(versions, tmp_path):
    a, name = versions[0], "model.layers.0.self_attn.o_proj.weight"
    weights, patched = load_file(a / "model.safetensors"), shutil.copytree(a, tmp_path / "patched")
    weights[name] = weights[name].roll(1, 0)
    save_file(weights, patched / "model.safetensors", metadata={"format": "pt"})
    values = weights[name].flatten()
    patch = SparseWeightPatch(
        name=name, indices=torch.arange(len(values)), values=values, full_shape=(576, 576)
    )
    save_sparse_patches([patch], tmp_path, version=1)

    transfer = {"weight_transfer_config": {"backend": "sparse_disk"}}
    with engine_on(a, hf_overrides=CONVERTED, block_size=16, **transfer) as engine:
        before, llm = engine.run([PAGES])[0], engine.llm
        llm.init_weight_transfer_engine({"init_info": {"patch_dir": str(tmp_path)}})
        llm.start_weight_update()
        llm.update_weights({"update_info": {"version": 1}})
        llm.finish_weight_update()
        assert_made_by(patched, engine, PAGES)
        assert abs(engine.run([PAGES])[0].cumulative_logprob - before.cumulative_logprob) > 0


@pytest.mark.parametrize("name", [LLADA, SDAR])
def test_each_token_in_flight_comes_from_the_weights_of_its_time(small_copy, tmp_path, name):
    """Under recorded graphs, with a pass in flight, and with some requests preempted."""
    a = small_copy(name)
    b = shutil.copytree(a, tmp_path / "b")
    weights = copies.random_weights(json.loads((a / "config.json").read_bytes()))
    copies.write_weights({key: weight.roll(1, -1) for key, weight in weights.items()}, b)
    keys = {"decoding": "fixed", **({"cache": "none"} if name == LLADA else {})}
    sampling = {"logprobs": 0, "ignore_eos": True, "output_kind": RequestOutputKind.CUMULATIVE}
    cases = [Case(list(range(n, n + 16)), 24, keys, sampling) for n in range(3)]
    others = ["asrd", "dico"] if name == LLADA else ["asrd", "s2d2"]
    cases += [Case([5] * 16, 24, {"decoding": policy}, sampling) for policy in others]
    limits = {"max_num_seqs": 6, "max_num_batched_tokens": 256, "block_size": 16}

    with recorded_engine_on(a, {"block_length": 8}, **limits) as engine:
        core, latest = engine.llm.llm_engine, {}

        def step():
            latest.update({int(out.request_id): out.outputs[0] for out in core.step()})

        for index, case in enumerate(cases):
            core.add_request(str(index), {"prompt_token_ids": case.prompt}, case.params())
        for _ in range(13):
            step()
        if name == SDAR:  # the worker then holds the blocks of requests that are not running
            engine.llm.reset_prefix_cache(reset_running_requests=True)
            step()
        steps_before = engine.runner.denoiser.tables.progress["steps_taken"].max()
        reload(engine, b)
        core.set_weight_version("b")
        while core.has_unfinished_requests():
            step()
        model = engine.defaults.model
        engine.assert_idle()

    assert [len(answer.token_ids) for answer in latest.values()] == [24] * len(cases)
    shape = model.mask_id, model.tokenizer_size, 8, not model.bidirectional
    networks = load_backbone(a), load_backbone(b)
    for index, case in enumerate(cases[:3]):
        answer = latest[index]
        by_a, by_b = (replay(network, case.prompt, answer, *shape) for network in networks)
        is_new = torch.tensor(vllm_dllm.report_of(answer).fixed_at) > steps_before
        assert is_new.sum() >= 8
        torch.testing.assert_close(logprobs_of(answer)[:8], by_a[:8], atol=2e-3, rtol=0)
        torch.testing.assert_close(logprobs_of(answer)[is_new], by_b[is_new], atol=2e-3, rtol=0)
        # No token of the old weights follows one of the new.
        from_b = (logprobs_of(answer) - by_b).abs() < 2e-3
        assert from_b.tolist() == sorted(from_b.tolist())


@pytest.mark.parametrize("mode", ["keep", "wait", "abort"])
def test_the_server_pauses_reloads_and_resumes(api, mode):
    expected = api.text(xargs={"decoding": "fixed"})
    body = {"model": "model", "prompt": SORT.prompt, "max_tokens": 200, "ignore_eos": True}
    body |= {"stream": True, "return_token_ids": True, "vllm_xargs": {"decoding": "fixed"}}
    update = {
        "method": "reload_weights",
        "kwargs": {"weights_path": str(checkpoint_path(api.name))},
    }
    with api.http.stream("POST", "/v1/completions", json=body) as reply:
        lines = reply.iter_lines()
        first = next(lines)
        try:
            assert api.http.post("/pause", params={"mode": mode}).status_code == 200
            assert api.post("/collective_rpc", update).status_code == 200
        finally:
            api.http.post("/resume")
        chunks = [json.loads(line[6:]) for line in (first, *lines) if line.startswith("data: {")]
    choices = [chunk["choices"][0] for chunk in chunks]
    if mode == "abort":
        assert choices[-1]["finish_reason"] in ("abort", "length")  # it may have ended first
    else:
        assert sum(len(choice["token_ids"]) for choice in choices) == 200
        assert "".join(choice["text"] for choice in choices).startswith(expected)
    assert api.text(xargs={"decoding": "fixed"}) == expected
