"""Rows to tasks and passages, on small files in each of the field's layouts."""

import contextlib
import csv
import json
from dataclasses import asdict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nanocapo.data.layouts import COLUMNS, read_passages, read_tasks, split_contents
from nanocapo.errors import UserError
from nanocapo.records import Passage, Task
from nanocapo.rewards import share_found

GOLD, OTHER = ("Old Mill", "It stands in Varn. It is red."), ("Varn", "A town.")
ASKED = {"id": "q", "question": "Where?"}
SENTENCES = [["It stands in Varn.", " It is red."], ["A town."]]
ON_THE_HUB = {
    "context": {"title": ["Old Mill", "Varn"], "sentences": SENTENCES},
    "supporting_facts": {"title": ["Old Mill", "Old Mill"], "sent_id": [0, 1]},
}
CARRIERS = {
    "hotpotqa": {
        "_id": "q",
        "question": "Where?",
        "answer": "Varn",
        "context": [["Old Mill", SENTENCES[0]], ["Varn", SENTENCES[1]]],
        "supporting_facts": [["Old Mill", 0], ["Old Mill", 1]],
    },
    "hotpotqa on the hub": {**ASKED, "answer": "Varn", **ON_THE_HUB},
    "flashrag": {**ASKED, "golden_answers": ["Varn"], "metadata": ON_THE_HUB},
    "musique": {
        **ASKED,
        "answer": "Varn",
        "paragraphs": [
            {"title": title, "paragraph_text": text, "is_supporting": title == "Old Mill"}
            for title, text in (GOLD, OTHER)
        ],
    },
    "squad": {
        "data": [
            {
                "title": "Old_Mill",
                "paragraphs": [{"context": GOLD[1], "qas": [{**ASKED, "answers": [{"text": "Varn"}] * 2}]}],
            },
            {"title": "Varn", "paragraphs": [{"context": OTHER[1], "qas": []}]},
        ]
    },
}


@pytest.fixture
def save(tmp_path):
    def save(*rows, name="set.jsonl"):
        lines = (row if isinstance(row, str) else json.dumps(row) for row in rows)
        (tmp_path / name).write_text("\n".join(lines), encoding="utf-8")
        return str(tmp_path / name)

    return save


@pytest.mark.parametrize("layout", CARRIERS)
def test_a_file_that_carries_paragraphs_is_its_own_corpus(save, layout):
    path = save(CARRIERS[layout])
    [task], passages = read_tasks(path), list(read_passages([path, save(CARRIERS["musique"], name="b")]))
    assert [(passage.title, passage.text) for passage in passages] == [GOLD, OTHER]
    assert task == Task("q", "Where?", ["Varn"], "set", [passages[0].id], ["Old Mill"], task.extra)
    assert "It is red" not in json.dumps(task.extra)


@pytest.mark.parametrize(
    ("columns", "answers"),
    [
        ({"answer": 1990.0}, ["1990"]),
        ({"answer": 0}, ["0"]),
        ({"answer": "a", "answer_aliases": ["b", "a"]}, ["a", "b"]),
        ({"answers": {"text": ["a", "b"], "answer_start": [1, 2]}}, ["a", "b"]),
        ({"answer": {"value": "a", "aliases": ["b"]}}, ["a", "b"]),
        ({"reward_model": {"ground_truth": {"target": ["a"]}}}, ["a"]),
        ({"golden_answers": None, "answer": "a"}, ["a"]),
        ({"answers": """['a' "b's"]"""}, ["a", "b's"]),
        ({"answer": '["a, b", "c"]'}, ["a, b", "c"]),
        ({"answer": "[0, 1]"}, ["[0, 1]"]),
        ({"golden_answers": "[-3, 7]"}, ["[-3, 7]"]),
        ({"answer": "[-pi, pi]"}, ["[-pi, pi]"]),
        ({"answer": True}, ["yes", "true"]),
        ({"golden_answers": [False]}, ["no", "false"]),
        ({"answer": "True"}, ["True"]),
        ({"choices": ["tin", "zinc"], "golden_answers": [1]}, ["zinc"]),
        ({"choices": ["tin", "zinc"], "answer": "0"}, ["tin"]),
        ({"choices": ["1", "2", "3"], "answer": 2}, ["3"]),
        ({"choices": ["1", "2", "3"], "answer": "2"}, ["2"]),
        ({"choices": [1, 2, 3], "answer": 2}, ["2"]),
        ({"options": ["tin", "zinc"], "answer": "B"}, ["zinc", "B"]),
        ({"options": ["B", "AB", "O"], "answer": "B"}, ["B"]),
        ({"options": {"A": "tin", "B": "zinc"}, "answer": "A"}, ["tin", "A"]),
        ({"choices": {"text": ["tin", "zinc"], "label": ["1", "2"]}, "answer": "2"}, ["zinc"]),
        ({"answer": "Zoe\u0308 \ud83d"}, ["Zoë \ufffd"]),
    ],
)
def test_answers_in_every_wrapping(save, columns, answers):
    assert read_tasks(save(ASKED | columns))[0].answers == answers


def test_ramp_masks_keep_their_order_and_repeats(save):
    [task] = read_tasks(save({**ASKED, "masks": ["b", "a", "b"]}))
    assert (task.answers, task.extra) == (["b; a; b"], {"masks": ["b", "a", "b"]})


def test_csv_text_stays_text(save):
    tasks = read_tasks(save("Question,Answer,Note", "a,007,x", "b, NA ,y", 'c,"1,000",z', name="my.v2.CSV"))
    assert [task.answers for task in tasks] == [["007"], ["NA"], ["1,000"]]
    assert tasks[2] == Task("2", "c", ["1,000"], "my.v2", extra={"note": "z"})


def test_numbers_and_booleans_that_an_export_printed(save):
    tasks = read_tasks(save("question,answer", "a,1990.0", "b,TRUE", "c,2.05"))
    assert [task.answers for task in tasks] == [["1990.0", "1990"], ["yes", "TRUE"], ["2.05"]]


@pytest.mark.parametrize("column", ["Prompt", "problem"])
def test_other_names_for_the_question(save, column):
    assert read_tasks(save(f"\t{column}\tAnswer", "0\tWhere?\tVarn"))[0].question == "Where?"


def test_blank_answers_are_left_out_and_counted_unless_they_are_many(save, capsys):
    rows = [{"question": f"q{n}", "answer": "a"} for n in range(20)]
    blanks = [{"question": "q", "answer": answer} for answer in (" ", float("nan"), [])]
    left_out = []
    tasks = read_tasks(save(*blanks[:2], *rows), left_out=left_out)
    assert (len(tasks), tasks[0].id, left_out) == (20, "2", ["0", "1"])
    assert "left out 2 questions" in capsys.readouterr().err
    with pytest.raises(UserError, match="line 1 has no answer, like 2 more rows"):
        read_tasks(save(*blanks, *rows))


@pytest.mark.parametrize(
    ("facts", "recall"), [([["Old_Mill", 0], ["Not carried", 0]], 0.5), ([["Old&#32;Mill", 0]], 1)]
)
def test_recall_is_of_all_the_supporting_pages_however_they_are_spelled(save, facts, recall):
    path = save(CARRIERS["hotpotqa"] | {"supporting_facts": facts})
    assert share_found(read_tasks(path)[0], list(read_passages(path))) == recall


@pytest.mark.parametrize(
    ("evidence", "columns", "ids", "titles"),
    [
        ({"evidence_list": [{"title": "A", "fact": "x"}, {"title": "A", "fact": "y"}]}, {}, [], ["A"]),
        ({"gold_docs": [{"docid": 7, "text": "x"}]}, {}, ["7"], []),
        ({"gold_docs": [{"title": "A", "text": "x"}]}, {}, [], ["A"]),
        ({"refs": "[{'id': 'd', 'title': 'A'}]"}, {"supporting_ids": "refs"}, ["d"], []),
        ({"refs": [{"id": "d", "title": "A"}]}, {"supporting_titles": "refs"}, [], ["A"]),
    ],
)
def test_evidence_as_a_list_of_documents(save, evidence, columns, ids, titles):
    [task] = read_tasks(save({**ASKED, "answer": "a", **evidence}), columns)
    assert (task.supporting_ids, task.supporting_titles) == (ids, titles)


def test_a_readme_does_not_hide_a_folder_of_tables(save, tmp_path):
    save("About these files.", name="README.md")
    save({"text": "It swims."})
    assert [passage.text for passage in read_passages(str(tmp_path))] == ["It swims."]


def test_paragraphs_need_not_start_on_the_first_row(save):
    assert [p.text for p in read_passages(save("question,context", "a,", "b,Text."))] == ["Text."]


def test_prose_that_opens_with_a_column_name_is_not_a_table(save):
    assert [p.text for p in read_passages(save("Contents", "One", name="a.txt"))] == ["Contents One"]


def test_columns_can_be_mapped_and_a_missing_one_is_reported(save, capsys):
    path = save({"My Prompt": "a", "question": "b", "meta": {"gold": 5}, "answer": "c"})
    [task] = read_tasks(path, {"question": "My Prompt", "answers": "meta.gold"})
    assert (task.question, task.answers, capsys.readouterr().err) == ("a", ["5"], "")
    read_tasks(path, {"answers": "gld"})
    assert "no column 'gld'" in capsys.readouterr().err
    with pytest.raises(UserError, match="no key 'querry'"):
        read_tasks(path, {"querry": "x"})


def test_merged_sets_that_reuse_ids_are_told_apart(save):
    rows = [{**ASKED, "answer": "a", "data_source": source} for source in ("nq", "popqa")]
    assert [(t.id, t.dataset) for t in read_tasks(save(*rows))] == [("nq/q", "nq"), ("popqa/q", "popqa")]


def test_unanswerable_questions_are_counted(save, capsys):
    assert len(read_tasks(save({**ASKED, "answer": "a"}, {**ASKED, "is_impossible": True}))) == 1
    assert "left out 1 questions" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"id": 1.0, "question": "b", "answer": "b"}, "has an empty or repeated id"),
        ({"id": "", "question": "b", "answer": "b"}, "has an empty or repeated id"),
        ({"question": " ", "answer": "b"}, "question is blank"),
        ({"question": "b", "answer": 2, "choices": ["x", "y"]}, "2 is past the last choice"),
        ({"question": "b", "answer": "b", "gold_docs": [{"text": "x"}]}, "no title column"),
        ({"question": ["b"], "answer": "b"}, "is not text"),
        ({"question": "b", "gold": "b"}, "no answers column .*'gold'.*data.columns.answers"),
    ],
)
def test_a_bad_row_is_never_dropped(save, row, message):
    with pytest.raises(UserError, match=f"line 2.*{message}"):
        read_tasks(save({"id": 1, "question": "a", "answer": "a"}, row), own_ids=True)


def test_a_corpus_keeps_every_row_in_order(save, capsys):
    first = save({"id": 9, "contents": '"T"\nx'}, {"id": 9, "contents": '"T"\nx'}, {"_id": "e", "text": ""})
    second = save("text\ttitle", "y\tU", name="excel.txt")
    expected = [Passage("9", "T", "x")] * 2 + [Passage("e", "", ""), Passage("3", "U", "y")]
    assert list(read_passages([first, second])) == expected
    assert "passages with no text" in capsys.readouterr().err


def test_split_contents():
    assert split_contents('"""Heroes"" (song)"\na\nb') == ('"Heroes" (song)', "a\nb")
    assert split_contents("Plain\ntext") == ("Plain", "text")
    assert split_contents("only text") == ("", "only text")


def test_a_folder_is_chunked_and_skipped_files_are_listed(tmp_path, capsys):
    (notes := tmp_path / "notes/sub").mkdir(parents=True)
    (notes.parent / "a.md").write_text("# Mill\n\nOne two. Three four five.", encoding="utf-16")
    (notes / "b.TXT").write_text("1 2 3 4 5 6")
    for name, content in {"c.png": b"x", "d.md": b" ", ".hidden.md": b"x"}.items():
        (notes / name).write_bytes(content)
    assert list(read_passages(str(notes.parent), chunk_words=4)) == [
        Passage("notes/a.md#0", "Mill", "Mill. One two."),
        Passage("notes/a.md#1", "Mill", "Three four five."),
        Passage("notes/sub/b.TXT#0", "b", "1 2 3 4"),
        Passage("notes/sub/b.TXT#1", "b", "5 6"),
    ]
    listed = capsys.readouterr().err
    assert all(name in listed for name in ("c.png", "d.md"))
    (notes / "e.md").write_bytes(b"Zo\xeb")
    with pytest.raises(UserError, match=r"e\.md: line 1 is not UTF-8"):
        list(read_passages(str(notes)))


KEYS = st.sampled_from(
    [name for names in COLUMNS.values() for name in names if "." not in name]
    + ["masks", "qas", "sentences", "metadata", "target", "value", "aliases", "choices", "label"]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.floats() | st.text(max_size=8) | st.text("[]'\",\\ 1", max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=200, derandomize=True, database=None, deadline=None)
@given(st.sampled_from(list(CARRIERS.values())), st.dictionaries(KEYS, VALUES, max_size=3))
def test_arbitrary_rows_give_records_or_a_user_error(tmp_path_factory, valid, changes):
    path = tmp_path_factory.getbasetemp() / "arbitrary.jsonl"
    path.write_text(json.dumps(valid.get("data", [valid])[0] | changes))
    with contextlib.suppress(UserError):
        for task in read_tasks(str(path)):
            assert task.id and task.question and task.answers
            json.dumps(asdict(task), allow_nan=False)
    with contextlib.suppress(UserError):
        assert all(isinstance(passage.text, str) for passage in read_passages(str(path)))


def test_structures_and_flags_printed_into_cells_are_read_as_they_were(tmp_path):
    rows = [
        ["question", "answers", "supporting_facts", "answerable"],
        ["Who?", {"text": ["Ann O'Dea", "Ann"], "answer_start": [4, 4]}, [["Mill", 0], ["Varn", 1]], True],
        ["How?", '{"a": 1}', json.dumps({"title": ["Mill", "Mill"], "sent_id": [0, 1]}), True],
        ["Why?", "[[1, 2], [3, 4]]", "", True],
        ["When?", "never", "", False],
    ]
    with (tmp_path / "q.csv").open("w") as file:
        csv.writer(file).writerows(rows)
    assert [(task.answers, task.supporting_titles) for task in read_tasks(str(tmp_path / "q.csv"))] == [
        (["Ann O'Dea", "Ann"], ["Mill", "Varn"]),
        (['{"a": 1}'], ["Mill"]),
        (["[[1, 2], [3, 4]]"], []),
    ]


def test_a_structure_printed_by_numpy_is_refused(tmp_path):
    cell = "{'text': array(['Ann'], dtype=object), 'answer_start': array([4], dtype=int32)}"
    (tmp_path / "q.csv").write_text(f'question,answers\nWho?,"{cell}"\n')
    with pytest.raises(UserError, match="is a printed structure"):
        read_tasks(str(tmp_path / "q.csv"))


def test_passages_are_not_lost_in_a_folder_of_questions(tmp_path):
    (tmp_path / "hotpot.jsonl").write_text(json.dumps(CARRIERS["hotpotqa"]))
    (tmp_path / "wiki.jsonl").write_text(json.dumps({"title": "Otter", "text": "It swims."}))
    with pytest.raises(UserError, match=r"wiki\.jsonl: row 1 is unlike the other rows"):
        list(read_passages(str(tmp_path)))


def test_a_linked_folder_is_refused_inside_a_corpus_but_read_when_listed(tmp_path):
    for name in ("notes", "more"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "a.md").write_text("It swims.")
    (tmp_path / "notes/team").symlink_to(tmp_path / "more")
    with pytest.raises(UserError, match="team is a link to a folder"):
        list(read_passages(str(tmp_path / "notes")))
    assert len(list(read_passages(str(tmp_path / "notes/team")))) == 1


def test_a_table_saved_as_txt_is_known_by_its_mapped_columns(tmp_path):
    (tmp_path / "c.txt").write_text("id\tname\tpage\n1\tOtter\tIt swims.\n")
    passages = read_passages(str(tmp_path / "c.txt"), {"text": "page", "title": "name"})
    assert list(passages) == [Passage("1", "Otter", "It swims.")]


NOTE = """---
owner: secret
---
Billing *notes*
===============

Run by [Priya Nair](https://example.com/priya)
since 2019

| port | use |
|---|---|
| 8443 | `api` |

- first item

```sh
# no heading
```
"""


def test_markdown_is_read_as_a_reader_sees_it(tmp_path):
    (tmp_path / "a.md").write_text(NOTE)
    [passage] = read_passages(str(tmp_path))
    assert passage.title == "Billing notes"
    assert passage.text == (
        "Billing notes. Run by Priya Nair since 2019. port | use. 8443 | api. first item. # no heading"
    )
    [verbatim] = read_passages(str(tmp_path), markdown="verbatim")
    assert "owner: secret" in verbatim.text and "https://example.com/priya" in verbatim.text


def test_markdown_keeps_its_text_between_rules_and_in_html(tmp_path):
    text = "---\n\n<img src='https://example.com'>\n\n# C#\nIt is <b>good</b>"
    text += "\n\n---\n<!-- draft --><p>A &amp; B</p>"
    (tmp_path / "a.md").write_text(text)
    assert [(p.title, p.text) for p in read_passages(str(tmp_path))] == [("C#", "C#. It is good. A & B.")]
