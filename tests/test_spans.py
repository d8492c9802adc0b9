"""RAMP's text side: which spans are found, which are refused, and that no task shows its answer."""

import random
import unicodedata
from itertools import combinations

import pytest

from nanocapo.methods.spans import find_spans, usable_spans
from nanocapo.ramp import make_task
from nanocapo.records import Passage

PAINTER = Passage(
    "p1",
    "Velmora Tash",
    "Velmora Tash is a painter. She was born in Quenby in 1873 and studied under Orrin Dask.",
)


def plain(text):
    """Lower-case unaccented words with a space on either side, written apart from the code under test."""
    characters = unicodedata.normalize("NFD", text.lower())
    kept = [c if c.isalnum() else " " for c in characters if unicodedata.category(c) != "Mn"]
    return f" {' '.join(''.join(kept).split())} "


def masked_task(passage, spans):
    """The task of the first seed that masks them all."""
    tasks = (make_task(passage, spans, seed, max_masks=len(spans)) for seed in range(200))
    return next(task for task in tasks if task["k"] == len(spans))


def check_task(passage, spans):
    task = masked_task(passage, spans)
    question = task["question"]
    assert sorted(task["masks"]) == sorted(spans)
    assert task["k"] == question.count("[mask]") == len(set(spans))
    shown = plain(question)
    for span in task["masks"]:
        assert ";" not in span
        assert span.lower() not in task["question"].lower()
        assert plain(span) not in shown
        question = question.replace("[mask]", span, 1)
    assert question == f"Title: {passage.title}\n{passage.text}"


def test_a_short_invented_passage_makes_a_task():
    assert usable_spans(PAINTER, find_spans(PAINTER)) == ["Quenby", "1873", "Orrin Dask"]
    task = masked_task(PAINTER, ["Orrin Dask", "Quenby"])
    assert task.pop("id") == masked_task(PAINTER, ["Quenby", "Orrin Dask"])["id"]
    assert task == {
        "question": "Title: Velmora Tash\n"
        "Velmora Tash is a painter. She was born in [mask] in 1873 and studied under [mask].",
        "masks": ["Quenby", "Orrin Dask"],
        "k": 2,
        "passage_id": "p1",
        "dataset": "ramp-k2",
        "supporting_ids": ["p1"],
        "supporting_titles": ["Velmora Tash"],
    }


def test_every_subset_is_a_valid_task_with_its_own_id():
    subsets = [
        list(subset) for k in (1, 2, 3) for subset in combinations(["Quenby", "1873", "Orrin Dask"], k)
    ]
    for subset in subsets:
        check_task(PAINTER, subset)
    assert len({masked_task(PAINTER, subset)["id"] for subset in subsets}) == 7


@pytest.mark.parametrize(
    ("text", "spans"),
    [
        ("She (born 3 May 1901) died on June 4, 1980 at home.", ["3 May 1901", "June 4, 1980"]),
        ("It was built by J. R. van der Ölm and Ana d'Arvo.", ["J. R. van der Ölm", "Ana d'Arvo"]),
        ('He wrote "The Salt of Quenby" and said "it was all for nothing".', ["The Salt of Quenby"]),
        ("It has 12,400 people and cost $3.5 million to build.", ["12,400", "$3.5 million"]),
        ("Critics of the plan left. In Quenby, nobody was sorry.", ["Quenby"]),
        ("Following Orrin Dask there were no more of them.", []),
        ("It (/kwen/ KWEN-bee; Old Tarn: Kvenbu) is a Tarnish town by the sea.", []),
        ("She led the Ministry of Salt and Deep Wells for a long time.", []),
        ("It is a mill in Quenby, North Tarn, that was Orrin Dask's home.", ["Quenby", "Orrin Dask"]),
        ("It was sold in the U.S. The rest of it was lost.", []),
        ("Orrin Dask 1873 Quenby 12 Velmora Tash 1880 Tarn 14.", []),
        ("Quenby may refer to: a town in Tarn, or a mill.", []),
    ],
)
def test_rules_find_whole_salient_spans(text, spans):
    assert find_spans(Passage("p", "Something", text)) == spans


@pytest.mark.parametrize(
    ("title", "text", "span"),
    [
        ("A", "She met Orrin Dask. Later Dask left.", "Orrin Dask"),
        ("Mira Dask", "She met Orrin Dask.", "Orrin Dask"),
        ("A", "She met Bo Li. Later Li left.", "Bo Li"),
        ("QUÉNBY", "It lies in Quenby.", "Quenby"),
        ("Que\u0301nby", "It lies in Quénby.", "Quénby"),
        ("Lodz", "It lies in Łódź.", "Łódź"),
        ("Søren", "She met Soren.", "Soren"),
        ("Aero", "It lies on Ærø.", "Ærø"),
        ("Da Nang", "It lies in Đà Nẵng.", "Đà"),
        ("Thor", "She met Þór.", "Þór"),
        ("Isik", "She met Işık.", "Işık"),
        ("A", "Of 1,200 men, 1200 came.", "1,200"),
        ("A", "Salt-Man, or Saltman.", "Salt-Man"),
        ("A", "In Tarnia they speak Tarnian.", "Tarnia"),
        ("A", "He joined the Royal Salt Guild (RSG).", "Royal Salt Guild"),
        ("A", "He joined the Royal Salt Guild (RSG).", "RSG"),
        ("A", "Born 3 May 1901, she left in 1901.", "3 May 1901"),
        ("A", "Her song was Title.", "Title"),
        ("A", "Her film was The Mask.", "The Mask"),
        ("A", "It lies in Quenby.", "Quen"),
        ("A", "It has 12,400 people.", "400"),
        ("A", "It lies in Quenby.", "quenby"),
        ("A", "It lies in Quenby.", "Tarn"),
        ("A", "It lies in Quenby.", "."),
        ("A", "It lies in Quenby.", ""),
        ("A", "They sang Salt; Sea.", "Salt; Sea"),
        ("A", "It lies in Quenby, by the [MASK].", "Quenby"),
        ("[mask]", "It lies in Quenby.", "Quenby"),
    ],
)
def test_a_span_that_is_given_away_or_not_there_is_refused(title, text, span):
    assert usable_spans(Passage("p", title, text), [span]) == []


def test_candidates_come_back_distinct_in_order_and_without_overlap():
    candidates = ["Dask", " 1873 ", "Orrin", "Orrin Dask", "1873", "painter"]
    assert usable_spans(PAINTER, candidates) == ["painter", "1873", "Orrin Dask"]


def test_a_generic_word_elsewhere_gives_nothing_away():
    passage = Passage("p", "A", "She left one university for the University of Quenby.")
    assert usable_spans(passage, ["University of Quenby"]) == ["University of Quenby"]


def test_arbitrary_text_gives_only_valid_tasks():
    words = "Orrin Dask dask Ölm O\u0308lm of the was near 1873 May 3 1,200 U.S. Title mask İz ß 渡辺"
    parts = [f" {word}" for word in words.split()] * 2 + list(".,;:()[]\"'-~\n\u0301")
    rng = random.Random(0)
    tasks = 0
    for _ in range(1500):
        text = "".join(rng.choices(parts, k=rng.randint(1, 25)))
        passage = Passage("p", rng.choice(parts).strip(), text)
        cuts = [text[start : start + rng.randint(1, 12)] for start in rng.choices(range(len(text)), k=20)]
        if spans := usable_spans(passage, find_spans(passage) + cuts):
            check_task(passage, rng.sample(spans, rng.randint(1, len(spans))))
            tasks += 1
    assert tasks > 500


@pytest.mark.parametrize("unit", ["(", "(a(b)", "[", ' "', " A.", "A-", " Ab of", "1,", " Ab, in"])
def test_long_repetitive_text_ends(unit):
    passage = Passage("p", "A", "it is so. " * 5000 + unit * 10_000)
    assert usable_spans(passage, find_spans(passage)) == []
