"""A task file as people really save it gives the rows of a clean one, or names the line."""

import json

import pyarrow.parquet
import pytest

from vllm_dllm.checkpoints.tasks import draw_problems
from vllm_dllm.tools.cli.answers import as_plain_text
from vllm_dllm.tools.cli.main import build_parser
from vllm_dllm.tools.cli.tasks.questions import load_questions
from vllm_dllm.tools.cli.tasks.task_files import Columns, Template, read_task_file

ROWS = [("Add 1, 2.", "3"), ('Say "é"\ntwice.', "0.50")]


def pairs_in(path, content, **columns):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [(row.prompt, row.answer) for row in read_task_file(path, Columns(**columns)).rows]


def questions_of(*flags):
    return load_questions(build_parser().parse_args(["tune", "tiny-sdar", *map(str, flags)]))


def turns(**contents):
    return [{"role": role, "content": content} for role, content in contents.items()]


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
        (
            "joined.csv",
            '\ufeffprompt,answer\r\n"Add 1, 2.",3\r\n'
            '\ufeffanswer,prompt\r\n0.50,"Say ""é""\r\ntwice."\r\n',
        ),
        ("a.csv", 'prompt,answer,"notes\n(optional)"\n"Add 1, 2.",3\n"Say ""é""\ntwice.",0.50,x'),
        ("a.csv", 'question,answer\n "Add 1, 2.", 3\n"Say ""é""\ntwice.", "0.50"\n'),
        ("a.json", json.dumps([{"question": p, "answer": a} for p, a in ROWS], indent=2)),
        ("a.txt", "".join(json.dumps({"problem": p, "solution": a}, indent=2) for p, a in ROWS)),
    ],
)
def test_every_spelling_gives_the_same_rows(tmp_path, name, text):
    assert pairs_in(tmp_path / name, text) == ROWS


@pytest.mark.parametrize(
    ("name", "text", "prompts"),
    [
        ("a.jsonl", '{"prompt": "def f():\\n    "}', ["def f():\n    "]),
        ("a.csv", 'id,prompt\n1,  x = 1 \n2,"\n y\n"', ["  x = 1 ", "\n y\n"]),
        ("a.csv", f"prompt\n{'a' * 150_000}", ["a" * 150_000]),
        ("a.tsv", 'prompt\tanswer\n"Hi" she said\t1\n"open\t2\n', ['"Hi" she said', '"open']),
        ("a.tsv", 'prompt\tanswer\n"if a:\n\tb"\t1\n', ["if a:\n\tb"]),
        ("a.tsv", "prompt\nAdd 1, 2.\n", ["Add 1, 2."]),
    ],
    ids=range(6),
)
def test_a_prompt_stays_as_it_was_written(tmp_path, name, text, prompts):
    assert [prompt for prompt, _ in pairs_in(tmp_path / name, text)] == prompts


def test_a_conversations_last_reply_is_its_answer(tmp_path):
    asked, chat = turns(system="Add.", user="1 2"), turns(system="Add.", user="1 2", assistant="3")
    path, cell = tmp_path / "a.txt", json.dumps(chat).replace('"', '""')
    assert pairs_in(path, json.dumps({"messages": chat})) == [(asked, "3")]
    assert pairs_in(path, f'messages\n"{cell}"') == [(asked, "3")]
    assert pairs_in(path, json.dumps({"prompt": chat, "answer": 4})) == [(asked, "4")]
    template, row = Template("{{prompt}} in {{unit}}"), {"messages": chat, "unit": "m"}
    rewritten = turns(system="Add.", user="1 2 in m")
    assert pairs_in(path, json.dumps(row), template=template) == [(rewritten, "3")]


def test_parquet_gives_the_same_rows(tmp_path):
    def pairs_of(**columns):
        pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "test-0.parquet")
        rows = read_task_file(tmp_path / "test-0.parquet", Columns()).rows
        return [(row.prompt, row.answer) for row in rows]

    assert pairs_of(Question=[p for p, _ in ROWS], answer=[a for _, a in ROWS]) == ROWS
    assert pairs_of(messages=[turns(user="1 2", assistant="3")]) == [(turns(user="1 2"), "3")]
    floats = pyarrow.array([0.1, 3], "float32")
    assert pairs_of(prompt=["a", "b"], answer=floats) == [("a", "0.1"), ("b", "3")]
    with pytest.raises(ValueError, match="row 2: the answer is missing"):
        pairs_of(prompt=["a", "b"], answer=[1, float("nan")])


def test_a_file_with_tests_and_no_answers_is_sent_to_a_scorer(tmp_path):
    row = {"task_id": 2, "prompt": "Write f.", "code": "f = abs", "test_list": ["assert f(-1)"]}
    (task := tmp_path / "mbpp.jsonl").write_text(json.dumps(row))
    args = build_parser().parse_args(["eval", "tiny-sdar", f"--task={task}", "--out=unused"])
    with pytest.raises(ValueError, match=r"has no answers.*'test_list'.*--match FILE\.py"):
        load_questions(args, answers_needed=True)
    with pytest.raises(ValueError, match=r"line 1: the answer must be .*--match FILE\.py"):
        questions_of("--task", task, "--answer-field", "test_list")


@pytest.mark.parametrize(
    ("last_row", "word"),
    [
        (",Total,2", "Total"),
        (",GRAND TOTAL:,2", "GRAND TOTAL:"),
        ("Average,1,2", "Average"),
        (",Total (1 rows),2", "Total (1 rows)"),
        ("2,Total 3 and 4.,7", None),
        ("2,Sum 3 4,7", None),
        ("2,Which average is 3 of 2 and 4?,mean", None),
    ],
)
def test_a_row_that_sums_up_a_sheet_is_named(tmp_path, capsys, last_row, word):
    (task := tmp_path / "a.csv").write_text(f"id,question,answer\n1,1+1,2\n{last_row}\n")
    assert len(questions_of("--task", task, "--template", "Q: {{prompt}}")) == 2
    warning = capsys.readouterr().err
    assert f"a.csv: line 3 says {word!r}" in warning if word else not warning


@pytest.mark.parametrize("match", ["number", "math"])
def test_a_spreadsheets_error_is_no_number(tmp_path, match):
    (task := tmp_path / "a.csv").write_text("question,answer\n1/0,#DIV/0!\n")
    with pytest.raises(ValueError, match="line 2: the answer '#DIV/0!' is a spreadsheet's error"):
        questions_of("--task", task, "--match", match)


def test_other_columns_and_a_template(tmp_path):
    path, text = tmp_path / "a.csv", "Title\nCity;Country;answer\nOslo;Norway;no\n"
    assert pairs_in(path, text, prompt="city", answer="Country") == [("Oslo", "Norway")]
    template = Template("{{City}}, {{country}} in \\boxed{}\n")
    assert pairs_in(path, text, template=template) == [("Oslo, Norway in \\boxed{}\n", "no")]
    with pytest.raises(ValueError, match=r"'gold'\. The fields are 'City', 'Country', 'answer'"):
        pairs_in(path, text, prompt="city", answer="gold")
    with pytest.raises(ValueError, match="line 3: in --template, 'town' is undefined"):
        pairs_in(path, text, template=Template("{{town}}"))


@pytest.mark.parametrize(
    ("template", "complaint"),
    [("Q: {prompt}", "double braces"), ("{{prompt}}\\nA:", "line break"), ("{{", "not a Jinja")],
)
def test_a_mistyped_template_is_refused(template, complaint):
    with pytest.raises(ValueError, match=complaint):
        Template(template)


def test_shots_come_after_the_system_text_and_are_not_asked(tmp_path, capsys):
    (task := tmp_path / "a.csv").write_text("question,answer\n1+1,2\n2+2,4\n")
    flags = ["--task", task, "--system", "Add.", "--template", "Q: {{prompt}}\nA:", "--shots", 1]
    (question,) = questions_of(*flags)
    shot = turns(system="Add.", user="Q: 1+1\nA:", assistant="2")
    assert question.prompt == shot + turns(user="Q: 2+2\nA:") and question.judge("4").right
    assert as_plain_text(question.prompt) == "Add.\n\nQ: 1+1\nA: 2\n\nQ: 2+2\nA:"
    assert not capsys.readouterr().err
    assert len(questions_of(*flags, "--shots-from", task)) == 2
    assert "line 2 is both a shot and a question" in capsys.readouterr().err
    with pytest.raises(ValueError, match="too few rows for --shots 2"):
        questions_of(*flags, "--shots", 2)


def test_the_bundled_task_is_the_demos():
    asked = [question.prompt for question in questions_of("--prompts", 9, "--seed", 2)]
    assert asked == [problem.prompt for problem in draw_problems(9, "test", 2)]


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("a.csv", b'prompt,answer\n"a\nb",1\nAdd 1, 2.,3\n', "line 4: more cells than the header"),
        ("a.csv", b'prompt,answer\na,1\n"b,2\nc,3\n', "line 3: .*check its quotes"),
        ("a.csv", b"prompt,answer\na,1\n\nb\n", "line 4: the answer is missing"),
        ("a.csv", b"prompt,answer\n,1\n", "line 2: the prompt is missing"),
        ("a.csv", b"in;out\na,b;1\n", "The fields are 'in', 'out'. Choose one with --prompt-field"),
        ("a.tsv", b'prompt\tanswer\n"a\t1\n5"\t2\n', "line 2: a quote opens here"),
        ("a.json", b'[\n{"prompt": "a"},\n{"prompt": "b",}\n]', "line 3: not JSON"),
        ("a.json", b'[{"prompt": "a"}, {"prompt": " "}]', "item 2 of the array: the prompt is"),
        ("a.csv", b"prompt,answer,Answer\na,1,2\n", "two columns are named 'answer'"),
        ("a.csv", "prompt,answer\né,1\n".encode("cp1252"), "not UTF-8"),
        ("a.csv", "prompt,answer\né,1\n".encode("utf-16"), "not UTF-8"),
        ("a.csv", b"prompt,answer\n", "no rows"),
        ("a.jsonl", b'{"prompt": "a", "answer": 1}\n{"prompt": "b",}\n', "line 2: not JSON"),
        ("a.jsonl", b'{"prompt": ["a"]}\n', "line 1: the prompt must be text, or a list of mes"),
        ("a.csv", b"id,prompt,answer\n1,a,2\nTotal,,2\n", "line 3: .* It says 'Total'"),
        ("a.parquet", b"version https://git-lfs", "cannot be read as Parquet"),
        ("a.jsonl", b"1\n", "line 1: expected an object"),
    ],
)
def test_a_bad_file_names_its_line(tmp_path, name, content, complaint):
    with pytest.raises(ValueError, match=complaint):
        pairs_in(tmp_path / name, content)
