"""The questions of `--blanks`: passages of a text file, cut with the model's tokenizer."""

import argparse
from functools import partial
from itertools import islice
from pathlib import Path

from vllm_dllm.tools.cli.answers import Generation
from vllm_dllm.tools.cli.start import tokenizer_of
from vllm_dllm.tools.cli.tasks.matching import same_text
from vllm_dllm.tools.cli.tasks.passages import passages_of, read_words
from vllm_dllm.tools.cli.tasks.questions import Question, warn

_FOR_PROMPTS = "max_tokens stop prompt_field answer_field template system shots shots_from".split()


def load_passages(args: argparse.Namespace) -> list[Question]:
    given = [name for name in _FOR_PROMPTS if getattr(args, name)]
    if given := given + ["match"] * (args.match.lower() != "exact"):
        flag = given[0].replace("_", "-")
        raise ValueError(f"--{flag} does not go with --blanks, whose passages have no prompt.")
    if not (path := Path(args.task).expanduser()).is_file():
        raise ValueError(f"--blanks needs a text file as --task, and {args.task} is not a file.")
    if not (words := read_words(path)):
        raise ValueError(f"{path} has no text.")
    most = Generation.from_args(args).max_tokens
    cut = passages_of(words, tokenizer_of(args), most, args.blanks, args.seed)
    if not (passages := list(islice(cut, args.prompts))):
        raise ValueError(
            f"{path} gives no passage of about {most} tokens. A passage needs words with spaces "
            "between them, which the model's tokenizer can spell. Try another --passage-tokens."
        )
    if len(passages) < (args.prompts or 0):
        warn(f"{path} has only {len(passages)} different passages, not {args.prompts}.")
    blanked, tokens = sum(p.open_tokens for p in passages), sum(p.tokens for p in passages)
    print(f"Cut {len(passages)} passages from {path}, and blanked {blanked} of {tokens} tokens.")
    return [
        Question(f"{path}: passage {number}", passage, partial(same_text, passage.text))
        for number, passage in enumerate(passages, start=1)
    ]
