"""Search by a page's name: `retriever.title_depth`."""

import json

import pytest

from retriever import open_retriever
from support.config import Data, Retrieval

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
        (3, "[[Ines Varga]]", [PAINTER, FILM]),  # the ferry is too deep
        (1, "[[Ines Varga]]", [FILM, PRIZE]),  # a shallow depth still gives k hits
    ],
)
def test_a_page_that_the_query_names_comes_first(data, depth, query, expected):
    [hits] = open_retriever(Retrieval(title_depth=depth), data).search([query], 2)
    assert [hit.title for hit in hits] == expected


def test_results_cached_without_titles_are_not_reused_with_them(data):
    identities = [open_retriever(Retrieval(title_depth=depth), data).identity for depth in (None, 5, 9)]
    assert identities[0] != identities[1] != identities[2]
