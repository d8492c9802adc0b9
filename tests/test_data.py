"""A run's data: names, splits, samples and the corpus."""

import json

import pytest

from nanocapo.config import Data, Retrieval
from nanocapo.data import load_data
from nanocapo.errors import UserError


@pytest.fixture
def save(tmp_path):
    def save(name, questions, prefix="", **columns):
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        rows = ({"id": f"{prefix}{q}", "question": q, "answer": "a", **columns} for q in questions)
        path.write_text("\n".join(map(json.dumps, rows)))
        return str(path)

    return save


def ids(tasks):
    return [task.id for task in tasks]


def numbered(count):
    return [f"q{number}" for number in range(count)]


def test_a_split_is_a_seeded_partition(save):
    path = save("all.jsonl", numbered(100))
    split = {"valid": 0.1, "test": 0.2}
    data = load_data(Data(train=path, split=split))
    assert (len(data.train), len(data.valid), len(data.test)) == (70, 10, 20)
    assert sorted(ids(data.train + data.valid + data.test)) == sorted(numbered(100))
    assert load_data(Data(train=path, split={"test": 0.2})).test == data.test
    assert load_data(Data(train=path, split=split, seed=1)).test != data.test
    backwards = load_data(Data(train=save("all.jsonl", numbered(100)[::-1]), split=split))
    assert backwards.test == data.test[::-1]


def test_copies_of_a_question_stay_on_one_side(save, capsys):
    path = save("all.jsonl", numbered(20) + [f"{question.upper()} ?" for question in numbered(20)])
    data = load_data(Data(train=path, split={"test": 0.5}))
    train, test = ({task.question.lower().strip(" ?") for task in side} for side in (data.train, data.test))
    assert (len(train), len(test), train & test, capsys.readouterr().err) == (10, 10, set(), "")


def test_each_set_is_sampled_and_train_is_not(save):
    sets = {"big": save("a.jsonl", numbered(50), "a", dataset="own"), "small": save("b.jsonl", "xy")}
    config = Data(train=save("train.jsonl", "cdefghij"), test=sets, sample=5)
    data = load_data(config)
    assert [task.dataset for task in data.test] == ["big"] * 5 + ["small"] * 2
    assert len(data.train) == 8
    assert ids(load_data(config).test) == ids(data.test)
    assert ids(load_data(config.model_copy(update={"seed": 1})).test) != ids(data.test)


def test_ids_and_names_are_qualified_only_where_they_clash(save):
    paths = [save("nq/test.jsonl", "ab"), save("popqa/test.jsonl", "b"), save("c/test.jsonl", "c")]
    test = load_data(Data(test=paths)).test
    assert ids(test) == ["nq/test/a", "nq/test/b", "popqa/test/b", "c"]
    assert [task.dataset for task in test] == ["nq/test", "nq/test", "popqa/test", "c/test"]


def test_the_corpus_defaults_to_the_files_that_carry_paragraphs(save):
    carrier, plain = save("a.jsonl", "a", context="Some text."), save("b.jsonl", "b")
    own = load_data(Data(train=carrier, test=plain))
    assert own.corpus == [carrier] and own.train[0].supporting_ids
    other = load_data(Data(train=carrier, corpus="wiki.jsonl"))
    assert other.corpus == ["wiki.jsonl"] and not other.train[0].supporting_ids
    assert load_data(Data(test=plain)).corpus == []
    remote = Retrieval(kind="remote", url="http://127.0.0.1/retrieve")
    assert not load_data(Data(train=carrier), remote).train[0].supporting_ids
    assert load_data(Data(train=carrier, corpus=carrier), remote).train[0].supporting_ids
    labelled = save("c.jsonl", "c", context="Some text.", supporting_ids=["w7"])
    assert load_data(Data(train=labelled), remote).train[0].supporting_ids == ["w7"]


def test_held_out_questions_leave_train_whatever_the_sample(save, capsys):
    files = {"train": save("a.jsonl", "abcd"), "valid": save("v.jsonl", "b"), "test": save("t.jsonl", "CDe")}
    data = load_data(Data(**files, sample=1))
    assert (ids(data.train), len(data.test)) == (["a"], 1)
    assert "left 3 of 4 questions out of train" in capsys.readouterr().err
    assert ids(load_data(Data(**files), keep_leaked=True).train) == list("abcd")


def test_the_training_file_itself_can_be_scored(save, capsys):
    path = save("a.jsonl", "ab")
    assert ids(load_data(Data(train=path, test=path)).train) == ["a", "b"]
    assert "training scores" in capsys.readouterr().err
    assert ids(load_data(Data(train=[path, save("b.jsonl", "c")], test=path)).train) == ["c"]


def test_mistakes_are_refused(save):
    path = save("a.jsonl", "abcd")
    for config, message in [
        (Data(train=path, corpus="toy:corpus"), "mixes the toy world"),
        (Data(train=path, split={"valid": 0.5, "test": 0.5}), "leaves none of 4"),
        (Data(test=[path, path]), "twice"),
        (Data(train=path + "x"), "does not exist"),
    ]:
        with pytest.raises(UserError, match=message):
            load_data(config)


@pytest.mark.parametrize("corpus", ["./d/q.jsonl", "d", "d/../d/q.jsonl"])
def test_a_file_is_part_of_the_corpus_however_its_path_is_spelled(save, tmp_path, monkeypatch, corpus):
    save("d/q.jsonl", "a", context="Some text.")
    monkeypatch.chdir(tmp_path)
    assert load_data(Data(train="d/q.jsonl", corpus=corpus)).train[0].supporting_ids


def test_tasks_are_made_from_a_corpus_once_until_it_changes(tmp_path, capsys):
    (tmp_path / "make.py").write_text(
        "def make(passages):\n"
        "    print('scanned')\n"
        "    return [{'question': 'Q?', 'answer': next(passages).text}]\n"
    )
    config = Data(train=f"{tmp_path}/make.py:make", corpus=f"{tmp_path}/c.txt")
    for text in ("Otters swim.", "Larks sing loudly."):
        (tmp_path / "c.txt").write_text(text)
        assert [load_data(config).train[0].answers for _ in range(3)] == [[text]] * 3
    assert capsys.readouterr().out.count("scanned") == 2
