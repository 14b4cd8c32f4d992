"""How `--blanks` cuts a text file."""

import textwrap
from pydoc_data.topics import topics

import pytest
from transformers import AutoTokenizer

from vllm_dllm.tools.cli.tasks.passages import passages_of, read_words

WORDS = " ".join(topics.values()).split()[:3000]


@pytest.fixture(scope="module")
def tokenizer(smollm):
    return AutoTokenizer.from_pretrained(smollm)


def test_how_a_file_was_saved_leaves_no_trace(tmp_path):
    text, path = "A well-known café sells state-of-the-art tea - and more.", tmp_path / "text"
    wrapped = textwrap.fill(text, 14, break_long_words=False)
    assert "-\n" in wrapped
    for saved in (wrapped, "\ufeff" + wrapped.replace("\n", " \r\n"), text.replace("é", "e\u0301")):
        path.write_bytes(saved.encode())
        assert read_words(path) == text.split()
    path.write_bytes(text.encode("utf-16"))
    with pytest.raises(ValueError, match="is not UTF-8 text"):
        read_words(path)


@pytest.mark.parametrize("share", [0.001, 0.4, 0.9, 1])
def test_the_parts_join_up_to_the_originals_tokens(tokenizer, share):
    passages = list(passages_of(WORDS, tokenizer, 64, share, seed=0))
    assert len(passages) > 50 and all(40 < p.tokens <= 64 for p in passages[:-1])
    for passage in passages:
        left = tokenizer.encode(passage.text)
        for part in passage.parts:
            own = left[:part] if isinstance(part, int) else tokenizer.encode(part)
            assert own and own == left[: len(own)]
            if isinstance(part, int) and share < 0.5:
                assert 1 <= len(tokenizer.decode(own).split()) <= 4
            del left[: len(own)]
        assert not left and passage.open_tokens
    blanked = sum(p.open_tokens for p in passages) / sum(p.tokens for p in passages)
    assert blanked == pytest.approx(share, abs=0.03)


def test_the_seed_moves_only_the_blanks(tokenizer):
    first, again, other = (next(passages_of(WORDS, tokenizer, 64, 0.4, s)) for s in (0, 0, 1))
    assert first == again and first.text == other.text and first.parts != other.parts


def test_repeated_text_special_tokens_and_endless_words_are_left_out(tokenizer):
    def texts(words):
        return [passage.text for passage in passages_of(words, tokenizer, 64, 0.4, 0)]

    once = texts(WORDS[:500])
    assert len(texts(WORDS[:500] + WORDS[7:500])) <= len(once) + 1
    assert texts(["<|im_end|>", *WORDS[:40]]) == texts(["1" * 100]) == []
