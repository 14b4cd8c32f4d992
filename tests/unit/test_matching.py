"""How `--match` judges a model's text."""

import json

import pytest

from tests.unit.test_task_files import questions_of
from vllm_dllm.tools.cli.tasks.numbers import final_number


@pytest.fixture
def judge(tmp_path):
    def judge_of(match, answer, prompt="How many?", **fields):
        (task := tmp_path / "a.jsonl").write_text(
            json.dumps({"question": prompt, "answer": answer, **fields})
        )
        return questions_of("--task", task, "--match", match)[0].judge

    return judge_of


def test_exact_and_contains(judge):
    assert judge("exact", "a  b")(" a\nb ").right and not judge("exact", "12")("It is 12.").right
    found = [judge("contains", "12")(text).right for text in ("It is 12.", "112", "12.5", "0.12")]
    assert found == [True, False, False, False]


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("3 * 4 = <<3*4=12>>12\n#### 12\nThat took 2 steps.", "12"),
        ("#### 1. Add them\nIt is \\boxed{7}, after 2 steps.", "7"),
        ("So she has **$1,250.50**.", "1,250.50"),
        ("They are 1,2,3.", "3"),
        ("It fell by 10-3", "3"),
        ("It ends at \N{MINUS SIGN}$5.", "-5"),
        (r"$\boxed{\$1{,}000}$", "1,000"),
        (r"\boxed{-\dfrac{3}{4}}", "-3/4"),
        (r"\boxed{x = 90^\circ}", "90"),
        (r"\boxed{12 \text{ apples}}", "12"),
        (r"\boxed{2\sqrt{3}}", None),
        (r"\boxed{2\frac{1}{2}}", None),
        ("<answer>\n\\boxed{41\n</answer>", "41"),
        ("\\boxed{41\r\nThat took \\text{2} steps.", "41"),
        ("\\boxed {\n1,041.\n\nStep 2", "1,041"),
        ("\\boxed{\n41\n} in 2 steps", "41"),
        (r"So $\boxed{\$41$, in 2 steps.", "41"),
        (r"\( \boxed{\frac{1}{2} \) of 8", "1/2"),
        (r"<answer>\boxed{$41</answer> 2", "41"),
        (r"4 and 5 make \boxed{9", "9"),
        (r"4 and 5 make \boxed{", None),
        ("\\boxed{2\\sqrt{3}\n", None),
        (r"\boxed{}41", "41"),
        ("In 2 steps, $\\boxed{ } -1,041$.\nStep 3", "-1,041"),
        (r"\boxed{}41. That took 2 steps.", "41"),
        (r"\boxed{}\$41}", "41"),
        (r"\boxed{\text{}}{41} in 2 steps", "41"),
        (r"\boxed{}\frac{1}{2}", "1/2"),
        (r"\boxed{}2\sqrt{3}", None),
        (r"$\boxed 41$ in 2 steps", "41"),
        (r"It is 41, so \boxed{}.", "41"),
        (r"\boxed{41}, in \boxed{} as asked in step 2", "41"),
        ("答案是42。", "42"),
        ("答案是-42。", "-42"),
        ("I do not know.", None),
    ],
)
def test_the_final_number(text, number):
    assert final_number(text) == number


def test_numbers_are_compared_by_value(judge):
    assert judge("number", "2 * 500 = 1000\n#### 1,000")("So 1000.0.") == (True, "1000.0", "1,000")
    assert judge("number", r"\frac{1}{2}")("It is .5").right
    assert not judge("number", "1")("It is 1/0").right


def test_a_label_that_is_only_in_the_working_is_wrong(judge, capsys):
    prompt, text = "Start with 6, and add 1.", "6 + 1 = 7."
    assert not judge("number", 6, prompt)(text).right and not capsys.readouterr().err
    assert judge("contains", 6, prompt)(text).right
    assert "1 of 1 prompts hold their own answer" in capsys.readouterr().err


@pytest.mark.parametrize("label", [r"2\sqrt{3}", "(1, 2)", "6 - 5i", "1,5", "Evelyn"])
def test_a_label_that_is_no_number_is_refused(judge, label):
    with pytest.raises(ValueError, match=r"line 1: the answer .* --match math"):
        judge("number", label)


def test_math_compares_formulas(judge):
    for label in (r"2\sqrt{3}", r"With $x = 2$, it is $\boxed{2\sqrt{3}}$."):
        verdicts = [judge("math", label)(rf"So $\boxed{{{x}}}$.") for x in (r"\sqrt{12}", 2, 3)]
        assert [verdict.right for verdict in verdicts] == [True, False, False]


def test_math_reads_a_box_that_is_left_open(judge):
    text = "\\boxed{2\\sqrt{3}\n</answer> That took 5 steps."
    assert [judge("math", label)(text).right for label in (r"\sqrt{12}", 5)] == [True, False]


def test_a_regex_takes_its_last_match(judge):
    for label in ("B", "The answer is (B)."):
        by_regex = judge(r"regex:answer is \((\w)\)", label)
        assert by_regex("The answer is (A). No, the answer is (B).") == (True, "B", "B")
        assert by_regex("B") == (False, None, "B")


SCORER = """
def score(text, row):
    return text in row["answer"]

def total(text, row):
    return int(text) == sum(row["terms"]), text

def silent(text, row):
    pass
"""


def test_a_scorer_from_the_users_file(judge, tmp_path):
    (scorer := tmp_path / "scorer.py").write_text(SCORER)
    assert [judge(scorer, ["a", "b"])(text).right for text in "bc"] == [True, False]
    assert judge(f"{scorer}:total", None, terms=[1, 2.0])("3") == (True, "3", None)
    for name, complaint in [
        ("total", "line 1: the scorer raised ValueError"),
        ("silent", "must return True or False"),
        ("absent", r"must define absent\(text, row\)"),
    ]:
        with pytest.raises(ValueError, match=complaint):
            judge(f"{scorer}:{name}", "a")("three")
    with pytest.raises(ValueError, match="line 1: the answer must be text or a number"):
        judge("exact", ["a", "b"])
