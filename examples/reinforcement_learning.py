"""One round of reinforcement learning on tiny-llada: sample, replay, train, update and score.

The reward teaches the toy to put Ada early when it shuffles a list of names.
"""

import re
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file
from vllm import LLM, SamplingParams

import vllm_dllm
from vllm_dllm.checkpoints import checkpoint_path

# These two stand in for your trainer's own copy of the model, and for its `save_pretrained`.
from vllm_dllm.model_executor.formats.weight_names import llama_as_llada
from vllm_dllm.reference.transformers_model import load_backbone

MODEL = checkpoint_path("tiny-llada")
PROMPT = "Shuffle Ada, Ben, Cleo, Dan, Eva, Finn, Gus, Hana, Ivy, Jon."
BLOCK_LENGTH = 32
ROLLOUTS = SamplingParams(
    n=8,
    temperature=1.0,
    seed=0,
    logprobs=0,
    max_tokens=48,
    ignore_eos=True,  # a step can see tokens past the end token, so those must be returned too
    extra_args={"report": True, "decoding": "threshold", "block_length": BLOCK_LENGTH},
)


def replay(
    model, prompt_ids, answer, mask_id, tokenizer_size, block, block_causal=False, shifted=False
):
    """Each token's logprob, from a plain forward pass over the canvas of the step that wrote it."""
    tokens = torch.tensor([*prompt_ids, *answer.token_ids])
    fixed_at = torch.tensor([-1] * len(prompt_ids) + vllm_dllm.report_of(answer).fixed_at)
    written = torch.arange(len(prompt_ids), len(tokens))
    steps, canvas_of = fixed_at[written].unique(return_inverse=True)
    canvases = torch.where(fixed_at < steps[:, None], tokens, mask_id)  # [steps, positions]
    # The model also saw the rest of the last block, as masks.
    rest = -len(tokens if block_causal else written) % block
    canvases = torch.nn.functional.pad(canvases, (0, rest), value=mask_id)

    blocks = torch.arange(canvases.size(1)) // (block if block_causal else canvases.size(1))
    sees = (blocks <= blocks[:, None]).expand(len(steps), 1, -1, -1)
    logits = model(canvases, attention_mask=sees).logits[canvas_of, written - int(shifted)]

    # The engine never draws the mask, nor an id that the tokenizer lacks.
    ids = torch.arange(logits.size(-1))
    logits = logits.masked_fill((ids == mask_id) | (ids >= tokenizer_size), -torch.inf)
    return logits.log_softmax(-1).gather(1, tokens[written, None])[:, 0]


def sample_and_replay(llm, model):
    """Returns the rollouts, and the [rollouts, tokens] logprobs that a trainer differentiates."""
    (request,) = llm.generate(PROMPT, ROLLOUTS, use_tqdm=False)
    tokenizer, answers = llm.get_tokenizer(), request.outputs
    vocabulary = tokenizer.mask_token_id, len(tokenizer)
    replayed = torch.stack(
        [replay(model, request.prompt_token_ids, a, *vocabulary, BLOCK_LENGTH) for a in answers]
    )
    reported = torch.tensor(
        [[row[t].logprob for t, row in zip(a.token_ids, a.logprobs, strict=True)] for a in answers]
    )
    torch.testing.assert_close(replayed, reported, atol=1e-3, rtol=0)
    print(f"The replay is within {(replayed - reported).abs().max():.0e} of the engine's logprobs.")
    return answers, replayed


def reward(text):
    names = [*re.findall(r"\w+", text), "Ada"]
    return -float(names.index("Ada"))


def train(model, logprobs, rewards):
    """One step of REINFORCE, with the group's mean reward as the baseline."""
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    (-advantages * logprobs.sum(1)).mean().backward()
    optimizer.step()


def send_weights(llm, model):
    weights = {llama_as_llada(name): tensor for name, tensor in model.state_dict().items()}
    with tempfile.TemporaryDirectory() as folder:
        save_file(weights, Path(folder, "model.safetensors"))
        llm.collective_rpc("reload_weights", kwargs={"weights_path": folder})


def one_round(llm):
    model = load_backbone(MODEL).requires_grad_(True)
    answers, logprobs = sample_and_replay(llm, model)
    texts = [answer.text for answer in answers]
    rewards = torch.tensor([reward(text) for text in texts])
    for answer, value in zip(answers, rewards, strict=True):
        passes = vllm_dllm.report_of(answer).forward_passes
        print(f"reward {value:3.0f}, {passes} passes: {answer.text}")

    def lead_of_the_best():
        pair = [texts[rewards.argmax()], texts[rewards.argmin()]]
        best, worst = vllm_dllm.score(llm, [PROMPT] * 2, pair, samples=32, seed=0)
        return best - worst

    before = lead_of_the_best()
    train(model, logprobs, rewards)
    send_weights(llm, model)
    after = lead_of_the_best()
    print(f"Log-likelihood of the best rollout less the worst: {before:.2f}, then {after:.2f}.")
    sample_and_replay(llm, model)  # the engine now agrees with the trained model
    return before, after


if __name__ == "__main__":
    one_round(LLM(str(MODEL), dtype="float32"))
