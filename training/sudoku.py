"""The recipe of tiny-sudoku: LLaDA's published fine-tuning loss, and nothing else."""

import random
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from tokenizers import Tokenizer
from torch import Tensor

from training.formats import SPECIAL_TOKENS, build_config, build_tokenizer, save_checkpoint
from training.optimizer import Optimizer
from vllm_dllm.checkpoints.tasks import Problem, Split, draw_problem
from vllm_dllm.reference.model import DenseModel

STEPS, BATCH = 4000, 24
CANVASES = (43, 48, 48, 64)  # the answer and its end token take 43 positions
# With this base, one rotary frequency turns once in a row of the grid, which is 7 tokens.
SHAPE = {"n_layers": 4, "rope_theta": 32.0}
# Training stops at the first check that reaches the target.
CHECK_EVERY, CHECK_PROMPTS, TARGET_ACCURACY = 400, 100, 0.75


def draw(count: int, split: Split, rng: random.Random) -> list[Problem]:
    return [draw_problem("sudoku", split, rng) for _ in range(count)]


def encode(tokenizer: Tokenizer, problems: list[Problem], canvas: int) -> Tensor:
    """Each prompt and its answer, padded with end-of-text tokens to fill the canvas."""
    pad, end, _ = map(tokenizer.token_to_id, SPECIAL_TOKENS["llada"])
    rows = []
    for problem in problems:
        answer = [*tokenizer.encode(problem.answer).ids, end]
        rows.append(tokenizer.encode(problem.prompt).ids + answer + [pad] * (canvas - len(answer)))
    return torch.tensor(rows)


def hidden_states(model: DenseModel, tokens: Tensor) -> Tensor:
    return model(model.embed_tokens(tokens), torch.arange(tokens.size(1))[None])[0]


def masked_loss(model: DenseModel, clean: Tensor, canvas: int) -> Tensor:
    """Mask each answer token with probability t, and weigh the masks' cross entropy by 1 / t."""
    count = len(clean)
    rate = ((torch.arange(count) + torch.rand(count)) / count * 0.999 + 0.001)[:, None]
    masked = torch.rand(clean.shape) < rate
    masked[:, :-canvas] = False
    hidden = hidden_states(model, clean.masked_fill(masked, model.config["mask_token_id"]))
    losses = F.cross_entropy(model.lm_head(hidden[masked]), clean[masked], reduction="none")
    return (losses / rate.expand_as(masked)[masked]).sum() / (count * canvas)


@torch.no_grad()
def accuracy(model: DenseModel, tokenizer: Tokenizer, problems: list[Problem]) -> float:
    """Decode one token a step, the most confident first, as one block with no cache."""
    canvas, mask = min(CANVASES), model.config["mask_token_id"]
    right = 0
    for first in range(0, len(problems), 10):  # small batches stay in the CPU's cache
        batch = problems[first : first + 10]
        tokens = encode(tokenizer, batch, canvas)
        answers = tokens[:, -canvas:].fill_(mask)
        for _ in range(canvas):
            logits = model.lm_head(hidden_states(model, tokens)[:, -canvas:])
            confidence, top = logits.softmax(-1).max(-1)
            best = confidence.masked_fill(answers != mask, -1).argmax(1, keepdim=True)
            answers.scatter_(1, best, top.gather(1, best))
        right += sum(map(Problem.accepts, batch, tokenizer.decode_batch(answers.tolist())))
    return right / len(problems)


def train(steps: int, seed: int, out: Path, state_file: Path) -> None:
    torch.manual_seed(seed)
    rng = random.Random(seed)
    tokenizer = build_tokenizer("llada", draw(100, "train", rng))
    tuning = draw(CHECK_PROMPTS, "tune", rng)
    model = DenseModel(build_config("llada", tokenizer) | SHAPE)
    torch.nn.init.normal_(model.embed_tokens.weight, std=0.5)
    optimizer = Optimizer(model, steps, state_file)

    total = 0.0
    for step in range(optimizer.done + 1, steps + 1):
        rng.seed(f"{seed}:{step}")
        torch.manual_seed(rng.getrandbits(32))
        canvas = rng.choice(CANVASES)
        loss = masked_loss(model, encode(tokenizer, draw(BATCH, "train", rng), canvas), canvas)
        loss.backward()
        total += loss.item()
        optimizer.step()
        if step % 50 == 0 or step == steps:
            print(f"step {step}: loss {total / 50:.4f}, {time.process_time():.0f} s", flush=True)
            total = 0.0
            optimizer.save()
            save_checkpoint(model, tokenizer, out)
        if step % CHECK_EVERY == 0:
            solved = accuracy(model, tokenizer, tuning)
            print(f"step {step}: solves {solved:.0%} of the tuning prompts", flush=True)
            if solved >= TARGET_ACCURACY:
                break
