"""A task file as people really save it gives the rows of a clean one, or names the line."""

import pytest

from vllm_dllm.cli.questions import matches
from vllm_dllm.cli.task_files import read_task_file

ROWS = [("Add 1, 2.", "3"), ('Say "é"\ntwice.', "0.50")]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", 'prompt,answer\n"Add 1, 2.",3\n"Say ""é""\ntwice.",0.50\n'),
        (
            "a.csv",
            '\ufeffsep=;\r\n Prompt ;ANSWER;\r\nAdd 1, 2.;3;\r\n;;\r\n"Say ""é""\r\ntwice.";0.50;',
        ),
        (
            "a.txt",
            'My task\r\rid\tanswer\tprompt\r1\t3\tAdd 1, 2.\r2\t 0.50\t"Say ""é""\rtwice."\r',
        ),
        ("a.CSV", 'prompt, answer\n"Add 1, 2.", 3\nprompt, answer\n"Say ""é""\ntwice.", 0.50\n\n'),
        (
            "a.jsonl",
            '\ufeff{"Prompt": "Add 1, 2.", "answer": 3}\r\n\r\n'
            '{"prompt": "Say \\"é\\"\\ntwice.", "answer": 0.50, "id": [1]}',
        ),
    ],
)
def test_every_spelling_gives_the_same_rows(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert [row[1:] for row in read_task_file(tmp_path / name)] == ROWS


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("a.csv", b'prompt,answer\n"a\nb",1\nAdd 1, 2.,3\n', "line 4: more cells than the header"),
        ("a.csv", b'prompt,answer\na,1\n"b,2\nc,3\n', "line 3: .*check its quotes"),
        ("a.csv", b"prompt,answer\na,1\n\nb\n", "line 4: the answer is missing"),
        ("a.csv", b"prompt,answer\n,1\n", "line 2: the prompt is missing"),
        ("a.csv", b"question,answer\na,1\n", "no header row names a 'prompt' column"),
        ("a.csv", b"prompt,answer,Answer\na,1,2\n", "two columns are named 'answer'"),
        ("a.csv", "prompt,answer\né,1\n".encode("cp1252"), "not UTF-8"),
        ("a.csv", "prompt,answer\né,1\n".encode("utf-16"), "not UTF-8"),
        ("a.csv", b"prompt,answer\n", "no rows"),
        ("a.jsonl", b'{"prompt": "a", "answer": 1}\n{"prompt": "b",}\n', "line 2: not one JSON"),
        ("a.jsonl", b'{"prompt": "a", "answer": [1]}\n', "line 1: the answer must be text"),
        ("a.jsonl", b"[1]\n", "line 1: expected an object"),
    ],
)
def test_a_bad_file_names_its_line(tmp_path, name, content, complaint):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=complaint):
        read_task_file(tmp_path / name)


def test_matching():
    assert matches("a  b", "exact", " a\nb ") and not matches("12", "exact", "It is 12.")
    found = [matches("12", "contains", text) for text in ("It is 12.", "112", "12.5", "0.12")]
    assert found == [True, False, False, False]
