"""What tiny-sudoku's predictions offer a policy: `python -m training.inspect_sudoku`."""

import random

import torch
from tokenizers import Tokenizer
from torch import Tensor

from training.sudoku import CANVASES, draw, encode, hidden_states
from vllm_dllm.checkpoints import checkpoint_path
from vllm_dllm.checkpoints.sudoku import DIGITS, EMPTY, SIZE
from vllm_dllm.reference.model import DenseModel

PROMPTS, CANVAS = 500, min(CANVASES)


def predict(model: DenseModel, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """The confidence and the top token at every position."""
    confidence, top = model.lm_head(hidden_states(model, tokens)).softmax(-1).max(-1)
    return confidence, top


def report(what: str, flags: Tensor) -> None:
    print(f"{what}: {flags.float().mean():.1%} of {len(flags)}")


def main() -> None:
    folder = checkpoint_path("tiny-sudoku")
    model, tokenizer = DenseModel.load(folder), Tokenizer.from_file(str(folder / "tokenizer.json"))
    mask = model.config["mask_token_id"]
    solved = encode(tokenizer, draw(PROMPTS, "tune", random.Random(0)), CANVAS)
    # The answer repeats the prompt's layout, so a cell to fill lies one prompt's length on.
    to_fill = (solved == tokenizer.encode(f" {EMPTY}").ids[0]).roll(solved.size(1) - CANVAS, 1)

    unsolved = solved.clone()
    unsolved[:, -CANVAS:] = mask
    confidence = predict(model, unsolved)[0][to_fill]
    report("Empty cells with a first confidence below 0.3", confidence < 0.3)
    report("  from 0.3 to 0.95", (confidence >= 0.3) & (confidence <= 0.95))
    report("  above 0.95", confidence > 0.95)

    echoed = (predict(model, solved)[1] == solved)[:, -CANVAS:]
    letters = echoed[:, : CANVAS - 1 : SIZE + 1].flatten()
    report("Right row letters that are the top prediction where they stand", letters)

    # Change one filled-in digit of each solution. It then clashes in its row, column and box.
    torch.manual_seed(0)
    rows, cell = torch.arange(PROMPTS), to_fill.float().multinomial(1)[:, 0]
    right = solved[rows, cell]
    digits = torch.tensor(tokenizer.encode(" " + " ".join(DIGITS)).ids)
    wrong = digits[(digits != right[:, None]).float().multinomial(1)[:, 0]]

    def top_given(token: Tensor) -> Tensor:
        return predict(model, solved.index_put((rows, cell), token))[1][rows, cell]

    report("Right digits that are the top prediction where they stand", top_given(right) == right)
    report("Wrong digits that are the top prediction where they stand", top_given(wrong) == wrong)
    report("The same cells, predicted rightly when masked", top_given(torch.tensor(mask)) == right)


if __name__ == "__main__":
    main()
