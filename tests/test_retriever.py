"""BM25, the index folder and the search and index commands."""

import io
import json
import math
import os
import random
import shutil
import subprocess
import sys
from collections import Counter
from dataclasses import asdict
from pathlib import Path

import pytest

from nanocapo import retriever
from nanocapo.config import Data, Retrieval
from nanocapo.errors import UserError
from nanocapo.retriever import open_retriever
from nanocapo.search import index, terms
from nanocapo.storage import file_stamps

ROOT = Path(__file__).parents[1]


def corpus_of(path, *texts):
    rows = [{"id": f"p{i}", "title": "", "text": text} for i, text in enumerate(texts)]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return Data(corpus=str(path))


def ids(engine, query, k=5):
    return [hit.id for hit in engine.search([query], k)[0]]


def refuse(*args):
    raise AssertionError("this work should have been saved")


@pytest.fixture
def data(tmp_path):
    return corpus_of(tmp_path / "corpus.jsonl", "The otters swim in rivers", "A heron stands in a river")


def test_bm25_equals_the_formula_and_ties_go_to_the_earlier_row(tmp_path):
    rng = random.Random(0)
    words = [f"w{i}" for i in range(12)]
    documents = [rng.choices(words, k=rng.randint(1, 6)) for _ in range(40)] * 2
    engine = open_retriever(Retrieval(), corpus_of(tmp_path / "c.jsonl", *map(" ".join, documents)))
    holding = Counter(word for document in documents for word in set(document))
    average = sum(map(len, documents)) / 80

    def score(document, word):
        idf = math.log(1 + (80 - holding[word] + 0.5) / (holding[word] + 0.5))
        count = document.count(word)
        return idf * count / (count + 1.5 * (0.25 + 0.75 * len(document) / average))

    queries = [rng.sample(words, 2) for _ in range(20)]
    for query, hits in zip(queries, engine.search([" ".join(query) for query in queries], 7), strict=True):
        scores = [round(sum(score(document, word) for word in query), 9) for document in documents]
        best = sorted(range(80), key=lambda row: -scores[row])[:7]
        assert [hit.id for hit in hits] == [f"p{row}" for row in best]
        assert [hit.score for hit in hits] == pytest.approx([scores[row] for row in best], rel=1e-5)


def test_no_padding_and_no_arbitrary_hits(data):
    engine = open_retriever(Retrieval(), data)
    assert sorted(ids(engine, "river", k=4)) == ["p0", "p1"]
    assert ids(engine, "Swimming OTTER", k=4) == ["p0"]
    assert engine.search(["the a in", "zebra", ""], 4) == [[], [], []]


def test_any_text_is_a_safe_query_or_passage(tmp_path):
    texts = ["caf\u00e9 \u2028 \x00 \U0001f9a6", "Apollo 8", "Apollo 9"]
    engine = open_retriever(Retrieval(), corpus_of(tmp_path / "c.jsonl", *texts))
    assert engine.search(["cafe\u0301"], 1)[0][0].text == texts[0]
    assert ids(engine, "apollo 9") == ["p2", "p1"]
    assert engine.search(["\ud800", "\x00", '"(*', "x" * 10**6], 3) == [[]] * 4


def test_a_single_letter_tells_names_apart(tmp_path):
    texts = [
        "Edda V ruled.",
        "Edda X ruled.",
        "Vitamin B heals a cut.",
        "Vitamin A heals.",
        "Edda's men don't.",
    ]
    engine = open_retriever(Retrieval(), corpus_of(tmp_path / "c.jsonl", *texts))
    queries = ["Edda X", "edda v", "what Vitamin A heals", "what is vitamin a?", "vitamin B"]
    assert [ids(engine, query, 1) for query in queries] == [["p1"], ["p0"], ["p3"], ["p3"], ["p2"]]
    assert engine.search(["of the a", "A zebra", "find a zebra", "Ada's"], 1) == [[]] * 4


def test_passages_without_spaces_are_not_kept_in_the_cache_of_words():
    terms._stems.cache_clear()
    assert terms.terms("mills " + "水車" * 20)[:3] == ["mill", "水", "車"]
    assert terms._stems.cache_info().currsize == 1


def test_other_terms_make_another_identity(tmp_path):
    stored = shutil.copytree(ROOT / "tests/stored/index", tmp_path / "stored")
    data = Data(corpus=str(stored / "corpus.jsonl"))
    places = [None, str(stored / "terms-1"), str(stored / "terms-2")]
    assert len({str(open_retriever(Retrieval(index=place), data).identity) for place in places}) == 3


def test_a_saved_index_opens_without_reading_the_corpus(data, monkeypatch):
    first = open_retriever(Retrieval(), data)
    monkeypatch.setattr(index, "read_passages", refuse)
    assert open_retriever(Retrieval(), data).search(["heron"], 1) == first.search(["heron"], 1)


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_index_gives_the_hits_that_it_gave(version, tmp_path, monkeypatch):
    """Releases ff38979 (terms 1) and ec4c51d (terms 2) wrote these folders, and their hits."""
    stored = shutil.copytree(ROOT / "tests/stored/index", tmp_path / "stored")
    monkeypatch.setattr(retriever, "_build_bm25", refuse)
    settings = Retrieval(index=str(stored / f"terms-{version}"))
    engine = open_retriever(settings, Data(corpus=str(stored / "corpus.jsonl")))
    assert engine.identity["terms"] == version
    results = engine.search((stored / "queries.txt").read_text().splitlines(), 5)
    expected = (stored / f"hits-{version}.jsonl").read_text().splitlines()
    assert [json.dumps([asdict(hit) for hit in hits]) for hits in results] == expected


def test_a_moved_corpus_is_not_indexed_again(data, tmp_path, monkeypatch):
    settings = Retrieval(index=str(tmp_path / "index"))
    first = open_retriever(settings, data)
    moved = Path(data.corpus).rename(tmp_path / "moved.jsonl")
    monkeypatch.setattr(retriever, "_build_bm25", refuse)
    assert open_retriever(settings, Data(corpus=str(moved))).identity == first.identity


def test_a_changed_corpus_is_rebuilt_in_the_cache_and_refused_elsewhere(tmp_path):
    path, named = tmp_path / "c.jsonl", Retrieval(index=str(tmp_path / "index"))
    before = open_retriever(Retrieval(), corpus_of(path, "otter"))
    open_retriever(named, Data(corpus=str(path)))
    stat = path.stat()
    data = corpus_of(path, "heron")
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))  # the same size and date, as `cp -p` may leave
    after = open_retriever(Retrieval(), data)
    assert (ids(after, "heron"), ids(after, "otter")) == (["p0"], [])
    assert after.identity != before.identity
    assert before.search(["otter"], 1)[0][0].text == "otter"  # a run under way keeps its index
    with pytest.raises(UserError, match="another corpus"):
        open_retriever(named, data)
    assert ids(open_retriever(named, corpus_of(path, "otter")), "otter") == ["p0"]


def test_a_users_files_are_never_taken_for_an_index(data, tmp_path):
    for location in (tmp_path, data.corpus):
        with pytest.raises(UserError, match=r"name a .*folder"):
            open_retriever(Retrieval(index=str(location)), data)
    assert [path.name for path in tmp_path.iterdir()] == ["corpus.jsonl"]
    with pytest.raises(UserError, match="part of the corpus"):
        open_retriever(Retrieval(index=str(tmp_path / "index")), Data(corpus=str(tmp_path)))


def test_a_failed_build_leaves_nothing_that_opens(data, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(AssertionError):
        patch.setattr(retriever, "_build_bm25", refuse)
        open_retriever(Retrieval(), data)
    assert ids(open_retriever(Retrieval(), data), "heron") == ["p1"]


@pytest.mark.parametrize("name", ["passages.jsonl", "offsets.npy", "data.csc.index.npy", "vocab.index.json"])
def test_a_damaged_index_is_named(data, tmp_path, name):
    settings = Retrieval(index=str(tmp_path / "index"))
    open_retriever(settings, data)
    [file] = tmp_path.rglob(name)
    file.write_bytes(file.read_bytes()[:-5])
    with pytest.raises(UserError, match="damaged"):
        open_retriever(settings, data)


def test_a_corpus_is_needed(tmp_path):
    for data in (Data(), corpus_of(tmp_path / "empty.jsonl"), corpus_of(tmp_path / "stop.jsonl", "of the")):
        with pytest.raises(UserError):
            open_retriever(Retrieval(), data)


def test_ranks_starting_together_build_once_without_faiss_or_torch(data):
    script = """
import sys, time
sys.modules.update(faiss=None, torch=None)
import retriever
build = retriever._build_bm25
retriever._build_bm25 = lambda *args: (print("built"), time.sleep(0.5), build(*args))
retriever.main()
"""
    command = [sys.executable, "-c", script, "search", "--corpus", data.corpus, "heron"]
    ranks = [subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    try:
        outputs = [rank.communicate(timeout=120)[0].splitlines() for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert sum(output.count("built") for output in outputs) == 1
    assert [json.loads(output[-1])[0]["id"] for output in outputs] == ["p1", "p1"]


def test_search_prints_one_list_for_each_line_of_stdin(data, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", "search", "--corpus", data.corpus, "--k", "1", "--retries", "1"])
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"heron\r\n\n\xff otter\n")))
    retriever.main()
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [[hit["id"] for hit in hits] for hits in lines] == [["p1"], [], ["p0"]]
    assert list(lines[0][0]) == ["id", "title", "text", "score"]


@pytest.mark.parametrize("flag", ["--k=0", "--kind=sparse", "--max-tokens=x", "--column=text"])
def test_a_wrong_flag_is_named(data, monkeypatch, flag):
    monkeypatch.setattr(sys, "argv", ["", "index", "--corpus", data.corpus, flag])
    with pytest.raises(UserError, match=flag[2:].partition("=")[0].replace("-", "_")):
        retriever.main()


def test_repeated_ids_are_reported(tmp_path, capsys):
    (tmp_path / "c.csv").write_text("doc_id,text\nd1,Otters swim.\nd1,Otters dive.\nd2,Herons stand.\n")
    open_retriever(Retrieval(), Data(corpus=str(tmp_path / "c.csv")))
    assert "1 passages repeat an earlier one's id" in capsys.readouterr().err


def test_a_link_to_a_folder_of_text_gives_the_ids_that_reading_it_does(tmp_path):
    (tmp_path / "v1").mkdir()
    (tmp_path / "v1/a.md").write_text("Otters swim.")
    (tmp_path / "current").symlink_to(tmp_path / "v1")
    for name in ("v1", "current"):
        engine = open_retriever(Retrieval(), Data(corpus=str(tmp_path / name)))
        assert ids(engine, "otters") == [f"{name}/a.md#0"]


def test_a_named_pipe_has_a_stamp_that_a_write_changes(tmp_path):
    pipe = tmp_path / "corpus.jsonl"
    os.mkfifo(pipe)
    before = file_stamps([pipe])
    os.utime(pipe, ns=(0, 0))
    assert file_stamps([pipe]) != before
