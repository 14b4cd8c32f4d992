"""The head on a CPU and its plain twin, against the reference. No engine runs here."""

import pytest
import torch

from vllm_dllm.config.sampling import Sampling
from vllm_dllm.config.traits import BLOCK_CAUSAL, ModelTraits
from vllm_dllm.kernels import head, head_numpy, head_torch, switches
from vllm_dllm.kernels.noise import Purpose
from vllm_dllm.kernels.statistics import BANNED, Filters
from vllm_dllm.model_executor.recorder import record
from vllm_dllm.reference.guess import Guesser
from vllm_dllm.tools.checks.sample_logits import SETTINGS, sample_filters, sample_logits

NARROW = ModelTraits(BLOCK_CAUSAL, 17, (), vocab_size=480, tokenizer_size=470)
WIDE = ModelTraits(BLOCK_CAUSAL, 17, (), vocab_size=9000, tokenizer_size=8990)
ROWS = 42  # every kind of row under every setting
each_model = pytest.mark.parametrize("model", [NARROW, WIDE], ids=["narrow", "wide"])


@pytest.fixture(params=["", "head"], ids=["numpy", "torch"])
def each_head(request, monkeypatch):
    monkeypatch.setenv(switches.VARIABLE, request.param)
    assert head.implementation(torch.device("cpu")) is (head_torch if request.param else head_numpy)


def guess(logits, row, model):
    temperature, min_p, top_k, top_p, from_p = SETTINGS[row % len(SETTINGS)]
    sampling = Sampling(temperature, min_p, top_k, top_p)
    guesser = Guesser(model, sampling, [], "sampling" if from_p else "raw")
    return guesser, guesser.guess(logits[row].float().nan_to_num(-torch.inf), row, said=[])


@each_model
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_predictions_are_the_references(each_head, model, dtype):
    logits = sample_logits(ROWS, model, dtype)
    results = head.predict(logits.clone(), sample_filters(ROWS, model), model)
    for row, result in enumerate(results.tolist()):
        _, g = guess(logits, row, model)
        assert result[:2] == [g.top, g.candidate], row
        figures = [g.confidence, g.entropy, g.margin, g.logit_margin]
        assert result[2:] == pytest.approx(figures, rel=1e-4, abs=1e-5), row
    greedy = slice(None, None, len(SETTINGS))
    torch.testing.assert_close(head.predict(logits, None, model)[greedy], results[greedy])


@each_model
def test_a_verify_pass_draws_from_the_references_residual(each_head, model):
    logits, drafted = (sample_logits(ROWS, model, torch.float32, seed) for seed in (0, 1))
    drafted[1] = logits[1]  # which leaves no residual
    filters = sample_filters(ROWS, model)
    drafts = head.predict(drafted.clone(), filters, model)[:, 1].long()
    results = head.resample(logits.clone(), drafted.clone(), drafts, filters, model)
    kept = [0, 2, 3, 4, 5]
    assert torch.equal(results[:, kept], head.predict(logits.clone(), None, model)[:, kept])
    for row in filters.temperature.nonzero()[:, 0].tolist():
        (guesser, p), (_, q) = guess(logits, row, model), guess(drafted, row, model)
        excess = (p.p - q.p).clamp(min=0)
        drawn = guesser.draw(excess if excess.any() else p.p, row, Purpose.CANDIDATE)
        assert results[row, 1] == drawn, row
        ratio = float(p.p[drafts[row]] / q.p[drafts[row]])
        assert float(results[row, 6]) == pytest.approx(ratio, rel=1e-4), row


@each_model
def test_a_rows_result_is_the_same_alone_and_in_a_chunk(model, monkeypatch):
    monkeypatch.setattr(head, "SLICE_LOGITS", 5 * model.vocab_size)
    logits, filters = sample_logits(ROWS, model, torch.float32), sample_filters(ROWS, model)
    with torch.inference_mode():
        together = head.predict(logits.clone(), filters, model)
    for row in range(ROWS):
        own = Filters(*(column[row : row + 1] for column in filters))
        (alone,) = head.predict(logits[row : row + 1], own, model)
        assert torch.equal(alone[:2], together[row, :2])
        torch.testing.assert_close(alone, together[row])


@each_model
@pytest.mark.parametrize("temperature", [1e-30, 1.0, 1e38])
@pytest.mark.parametrize(("top_k", "top_p"), [(1, 1.0), (99, 1.0), (1e6, 0.0), (99, 1 - 1e-7)])
def test_no_setting_draws_a_banned_token(each_head, model, temperature, top_k, top_p):
    logits = torch.full((8, model.vocab_size), BANNED)
    logits[:4, 300], logits[:4, 301] = -1e6, -2e6
    logits[4:6, 300] = torch.tensor([torch.nan, torch.inf])
    settings = torch.tensor([temperature, 0, top_k, top_p, 1])[:, None].repeat(1, 8)
    results = head.predict(logits, Filters(*settings, sample_filters(8, model).key), model)
    assert results.isfinite().all() and set(results[:6, 1].tolist()) <= {300, 301}
    assert (results[:, :2] != model.mask_id).all() and (results[:, :2] < model.tokenizer_size).all()


def test_a_graph_can_hold_the_plain_twin():
    logits, filters = sample_logits(7, NARROW, torch.bfloat16), sample_filters(7, NARROW)
    drafts, results = torch.arange(7), []
    recording = record(
        lambda: results.append(head_torch.resample(logits, logits * 2, drafts, filters, NARROW))
    )
    logits.copy_(sample_logits(7, NARROW, torch.bfloat16, seed=1))
    recording.replay()
    assert torch.equal(results[0], head_torch.resample(logits, logits * 2, drafts, filters, NARROW))
    record(lambda: head_torch.predict(logits, filters, NARROW))


def test_an_unknown_switch_is_named(monkeypatch):
    monkeypatch.setenv(switches.VARIABLE, " head, split_keys ,")
    assert switches.disabled() == {"head", "split_keys"}
    monkeypatch.setenv(switches.VARIABLE, "head,flash")
    with pytest.raises(ValueError, match=r"VLLM_DLLM_DISABLE names 'flash'.*flash_attention"):
        switches.enabled("head")
