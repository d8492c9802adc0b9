"""Files as other projects publish them, and as people save or type them."""

import gzip
import json

import pytest
from common import call_main
from servers import openai_mock

from nanocapo import eval as eval_script
from nanocapo.config import Data, Retrieval, Role
from nanocapo.data.layouts import read_passages, read_tasks
from nanocapo.errors import UserError
from nanocapo.records import Task
from nanocapo.retriever import open_retriever
from nanocapo.run.scores import score_predictions
from nanocapo.storage import read_json


@pytest.fixture
def save(tmp_path):
    def write(content, name="file"):
        (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
        return str(tmp_path / name)

    return write


PAGE = [{"title": "Norway"}]
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Capital?"}]
QUESTIONS = {
    "joined aliases": {"question": "Capital?", "ground_truth": ["Oslo <|answer_split|> Kristiania"]},
    "verl": {"prompt": CHAT, "reward_model": {"ground_truth": {"target": ["Oslo", "Kristiania"]}}},
    "TriviaQA": {"Data": [{"Question": "Capital?", "Answer": {"Value": "Oslo", "Aliases": ["Kristiania"]}}]},
    "KILT": {
        "input": "Capital?",
        "output": [{"provenance": PAGE}, {"answer": "Oslo"}, {"answer": "Kristiania"}],
    },
    "curly quotes": "question;answers\nCapital?;[“Oslo”, ‘Kristiania’]",
    "no quotes": "question;answers\nCapital?;[Oslo, Kristiania]",
    "a title": "Quiz, spring round\n\nquestion;answers\nCapital?;['Oslo', 'Kristiania']",
    "a second header": "question;answers\nCapital?;['Oslo', 'Kristiania']\nQuestion;Answers",
    "a total": "question;answers\nCapital?;['Oslo', 'Kristiania']\nTotal;1\n;\n",
}


@pytest.mark.parametrize("layout", QUESTIONS)
def test_a_layout_gives_the_same_question(save, layout):
    [task] = read_tasks(save(QUESTIONS[layout]))
    assert (task.question, task.answers) == ("Capital?", ["Oslo", "Kristiania"])
    assert task.supporting_titles == (["Norway"] if layout == "KILT" else [])


@pytest.mark.parametrize(
    ("column", "cell", "answers"),
    [
        ("answers", "['7', 8.5]", ["7", "8.5"]),
        ("answers", "[1,200, 1.5]", ["1,200", "1.5"]),
        ("answers", "[O'Neill, 1,200 men]", ["O'Neill", "1,200 men"]),
        ("answer", "[0, 1]", ["[0, 1]"]),
        ("answer", "[sic]", ["[sic]"]),
        ("answer", "[a, b]", ["a", "b", "[a, b]"]),
    ],
)
def test_a_list_in_a_cell(save, column, cell, answers):
    assert read_tasks(save(f"question;{column}\nQ;{cell}"))[0].answers == answers


def test_mapped_columns_tell_the_header_from_a_title(save):
    [task] = read_tasks(save("Quiz\nFrage;Antwort\nQ;A"), {"question": "Frage", "answers": "Antwort"})
    assert (task.question, task.answers) == ("Q", ["A"])


@pytest.mark.parametrize("ids", [[None, "b"], ["a", "a"]])
def test_rows_with_bad_ids_are_numbered_unless_predictions_need_them(save, ids, capsys):
    path = save([{"id": id, "question": "Q", "answer": "A"} for id in ids])
    assert [task.id for task in read_tasks(path)] == ["0", "1"] and "numbered" in capsys.readouterr().err
    with pytest.raises(UserError, match="predictions are matched by id"):
        read_tasks(path, own_ids=True)


def test_a_stray_quote_in_tsv_merges_no_rows_and_a_quoted_line_break_stays(save):
    texts = ['"Go west, he said', "and so", 'they did"', "one\ntwo"]
    path = save('id\ttext\n1\t"Go west, he said\n2\tand so\n3\tthey did"\n4\t"one\ntwo"\n')
    assert [passage.text for passage in read_passages(path)] == texts


def test_kilts_corpus_and_markdown_lose_their_marks(save):
    kilt = {"_id": "1", "wikipedia_title": "Oz", "text": ["Oz\n", "Section::::Land.\n", "It is green.\n"]}
    markdown = "# Oz #\n## In C#\nSee issue #4.\n```\n# a comment\n```\n"
    found = read_passages([save(kilt), save(markdown, "oz.md")])
    expected = ["Land. It is green.", "Oz. In C#. See issue #4. # a comment"]
    assert [(passage.title, passage.text) for passage in found] == [("Oz", text) for text in expected]


@pytest.mark.parametrize("end", ["\r", "\r\n"])
def test_markdown_with_other_line_ends(save, end):
    [passage] = read_passages(save(end.join(["# Oz", "It is green.", "## Land", "Flat."]), "oz.md"))
    assert (passage.title, passage.text) == ("Oz", "Oz. It is green. Land. Flat.")


TEXTS = {
    "東京の塔": "東京タワーは赤い塔です",
    "แม่น้ำ": "แม่น้ำโขงยาวมาก",
    "नदी": "गंगा नदी लंबी है",
    "서울": "서울은 크다",
}


def test_bm25_searches_scripts_without_spaces_or_with_vowel_signs(save):
    retriever = open_retriever(Retrieval(), Data(corpus=save([{"text": text} for text in TEXTS.values()])))
    assert [hits[0].text for hits in retriever.search(list(TEXTS), 1)] == list(TEXTS.values())


@pytest.mark.parametrize(
    ("predictions", "em"),
    [
        ({"A": "8443", "b": "nan"}, 1),
        ({"answer": {"A": "8443", "b": "x"}, "sp": {"A": []}}, 0.5),
        ("id,prediction\nA,8443.0\nb,nan", 1),
        ('{"id": "A", "prediction": 8443}\n{"id": "b", "prediction": NaN}', 0.5),
        ("id,prediction,Status\nA,8443,OK\nb,, Void", 1),
    ],
)
def test_predictions_in_other_forms(save, tmp_path, capsys, predictions, em):
    questions = save("id,question,answer,dataset\nA,Port?,8443,\x1b[2Jx\nb,Bread?,nan,y", "q")
    call_main(eval_script, "--questions", questions, "--predictions", save(predictions), "--out", tmp_path)
    assert read_json(tmp_path / "summary.json")["em"] == em and "\x1b" not in capsys.readouterr().out


def test_an_outage_chooses_no_mean():
    tasks = [Task(str(n), f"Dead {n}?", ["x"]) for n in range(3)]
    rows = [{"id": str(n), "prediction": text, "status": "ok"} for n, text in enumerate(["x", "", ""])]
    with openai_mock(500) as mock:
        assert score_predictions(tasks, rows, None, Role(url=mock.url, model="m", retries=0))["judge"] is None
    rows[1]["status"] = rows[2]["status"] = "void"
    assert score_predictions(tasks, rows, None)["em"] is None


@pytest.mark.parametrize(
    ("start", "unit", "words"),
    [
        (b'{"text": "a"}\n{"text": "b"}\n', b"x", "line 3 is over 16,777,216"),
        (b"", b" \n", "blank characters"),
    ],
)
def test_a_small_gzip_that_never_ends_is_refused_early(tmp_path, start, unit, words):
    block = gzip.compress(unit * 2**22)
    (tmp_path / "bomb").write_bytes(gzip.compress(start) + block * 512)
    with pytest.raises(UserError, match=words):
        list(read_passages(str(tmp_path / "bomb")))
