"""The toy world: its questions follow from its passages, and its splits share no entity."""

from itertools import pairwise

import pytest

from nanocapo.data.toy import make_world, toy_file
from nanocapo.errors import UserError


def test_each_question_is_a_chain_through_its_evidence():
    passages, questions = make_world(size=20)
    text = {passage["id"]: passage["text"] for passage in passages}
    assert len(text) == len(passages)
    for row in (row for rows in questions.values() for row in rows):
        chain = [*row["supporting_ids"], *row["golden_answers"]]
        assert [name for name in chain if name in row["question"]] == chain[:1]
        assert all(name in text[earlier] for earlier, name in pairwise(chain))
    assert {len(row["supporting_ids"]) for row in questions["test"]} == {1, 2, 3}


def test_held_out_questions_are_about_held_out_entities():
    _, questions = make_world(size=20)
    names = [{name for row in rows for name in row["supporting_ids"]} for rows in questions.values()]
    assert len(set.union(*names)) == sum(map(len, names))


def test_the_seed_makes_the_world_and_the_hops_only_its_questions():
    passages, questions = make_world(size=10, min_hops=2, hops=2)
    assert {len(row["supporting_ids"]) for row in questions["train"]} == {2}
    assert passages == make_world(size=10)[0] != make_world(size=10, seed=1)[0]


@pytest.mark.parametrize(
    "path", ["toy:dev", "toy:train?hops=4", "toy:train?min_hops=3&hops=2", "toy:test?x=1"]
)
def test_a_wrong_path_is_refused(path):
    with pytest.raises(UserError, match="is not a toy path"):
        toy_file(path)
