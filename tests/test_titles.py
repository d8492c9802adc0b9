"""Search by a page's name: `retriever.title_depth`."""

import json
from unittest.mock import patch

import pytest

from nanocapo.config import Config, Data, Retrieval
from nanocapo.errors import UserError
from nanocapo.records import Passage
from nanocapo.retriever import BM25, open_retriever
from nanocapo.runtime import Query, Runtime
from nanocapo.search.terms import named_first

# Each page is longer than the last, so BM25 ranks them in this order for "Ines Varga".
PAGES = {
    "Grey Harbour": "Ines Varga.",
    "Ines Varga Prize": "An award that is given every second year.",
    "Ines Varga (painter)": "She painted boats, nets and piers in a small northern town for forty years.",
    "The Ines Varga": "A ferry: cars, cattle, mail, people went over a wide cold bay for thirty long years.",
    "The Who": "A band.",
}
FILM, PRIZE, PAINTER, FERRY, _ = PAGES


@pytest.fixture
def data(tmp_path):
    rows = [json.dumps({"id": title, "title": title, "text": text}) for title, text in PAGES.items()]
    (tmp_path / "corpus.jsonl").write_text("\n".join(rows))
    return Data(corpus=str(tmp_path / "corpus.jsonl"))


@pytest.mark.parametrize(
    ("depth", "query", "expected"),
    [
        (None, "[[Ines Varga]]", [FILM, PRIZE]),
        (9, "Ines Varga", [FILM, PRIZE]),
        (9, "[[Ines Varga]]", [PAINTER, FERRY]),
        (9, "[[ ines VARGA. ]]", [PAINTER, FERRY]),
        (9, "ferry [[Ines Varga]]", [FERRY, PAINTER]),
        (9, "[[Ines Varga (painter)]]", [PAINTER, FILM]),
        (9, "[[Varga]]", [FILM, PRIZE]),  # part of a name is no name
        (9, "Grey Harbour band [[of]]", [FILM, "The Who"]),  # nor is a name of no telling word
        (9, "[[Grey]][[Harbour]]", [FILM]),
        (3, "[[Ines Varga]]", [PAINTER, FILM]),  # the ferry is too deep
        (1, "[[Ines Varga]]", [FILM, PRIZE]),  # a shallow depth still gives k hits
    ],
)
def test_a_page_that_the_query_names_comes_first(data, depth, query, expected):
    [hits] = open_retriever(Retrieval(title_depth=depth), data).search([query], 2)
    assert [hit.title for hit in hits] == expected


@pytest.mark.parametrize(
    ("query", "weight", "order"),
    [
        ("[[Grey Harbour]]", 1.5, "bacde"),  # 12, 10, 7.5, 7 and 6
        ("[[Grey Harbour]]", 2.5, "bcade"),
        ("[[Grey Harbour]]", 1.1, "abdec"),
        ("[[Harbour Grey]] [[grey harbours]]", 2, "deabc"),
        ("[[the]] [[]]", 9, "abdec"),
    ],
)
def test_a_hit_that_spells_the_name_out_counts_for_more(query, weight, order):
    hits = [
        Passage("a", "Gulls", "A grey gull in a harbour.", 10),
        Passage("b", "Ferries", "From the GREY-harbour pier.", 8),
        Passage("d", "Paint", "In harbour grey.", 7),
        Passage("e", "Ports", "Two grey harbours.", 6),
        Passage("c", "Grey Harbour Prize", "An award.", 5),
    ]
    assert "".join(hit.id for hit in named_first(query, hits, weight)) == order


def test_a_page_stays_ahead_of_a_mention_and_a_mention_passes_a_near_miss(data):
    def titles(query, weight):
        [hits] = open_retriever(Retrieval(title_depth=9, mention_weight=weight), data).search([query], 1)
        return [hit.title for hit in hits]

    assert titles("[[Ines Varga]]", 9) == [PAINTER]
    assert titles("ferry cars cattle [[Varga Prize]]", 1) == [FERRY]
    assert titles("ferry cars cattle [[Varga Prize]]", 9) == [PRIZE]


@pytest.mark.parametrize(
    "others", [{}, {"title_depth": 9, "kind": "dense"}, {"title_depth": 9, "reranker": "x"}]
)
def test_a_mention_weight_that_could_not_act_is_refused(data, others):
    with pytest.raises(UserError, match="mention_weight needs"):
        open_retriever(Retrieval(mention_weight=2, **others), data)


def test_a_search_does_not_depend_on_the_others_in_its_batch(data):
    queries = [Query("[[Ines Varga]]", 1), Query("band", 9)]
    Runtime(Config(model="tiny", data=data, retriever={"title_depth": 1})).search(queries)
    assert [hit.title for hit in queries[0].passages] == [FILM]


def test_results_cached_without_titles_are_not_reused_with_them(data):
    identities = [open_retriever(Retrieval(title_depth=depth), data).identity for depth in (None, 5, 9)]
    assert identities[0] != identities[1] != identities[2]
    assert open_retriever(Retrieval(title_depth=9, mention_weight=2), data).identity != identities[2]


def test_a_batch_keeps_its_order_and_only_a_query_with_a_name_searches_deep(data):
    retriever = open_retriever(Retrieval(title_depth=9), data)
    with patch.object(BM25, "search", autospec=True, side_effect=BM25.search) as search:
        results = retriever.search(["[[Ines Varga]]", "band", "[[Ines Varga]]"], 1)
    assert [hit.title for [hit] in results] == [PAINTER, "The Who", PAINTER]
    assert {(query, call.args[2]) for call in search.mock_calls for query in call.args[1]} == {
        ("band", 1),
        ("Ines Varga", 9),
    }
