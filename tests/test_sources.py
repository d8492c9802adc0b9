"""The built-in task sources."""

from itertools import groupby

import pytest

from nanocapo.data.tasks import TaskEnv, grouped, shuffled
from nanocapo.errors import UserError
from nanocapo.records import Task

TASKS = [Task(str(n), "?", ["a"], supporting_ids=[str(n % 4)]) for n in range(12)]


def drawn(source, steps):
    env = TaskEnv(TASKS, size=4, steps=6, seed="0", folder=None, map=None)
    return [task for step in steps for task in source(step, env)]


@pytest.mark.parametrize("source", [shuffled, grouped])
def test_each_epoch_has_every_task_once_in_an_order_of_its_own(source):
    first, second = drawn(source, [1, 2, 3]), drawn(source, [4, 5, 6])
    assert sorted(int(t.id) for t in first) == sorted(int(t.id) for t in second) == list(range(12))
    assert first != second and drawn(source, range(1, 7)) == first + second


def test_a_saved_result_serves_only_the_same_questions(tmp_path):
    def saved(tasks, value):
        return TaskEnv(tasks, size=1, steps=1, seed="0", folder=tmp_path, map=None).once("n", lambda: value)

    edited = [Task("0", "Another?", ["a"]), *TASKS[1:]]
    assert [saved(TASKS, 1), saved(TASKS, 2), saved(edited, 3)] == [1, 1, 3]
    (tmp_path / "n.json").write_text('{"version": 1, "value": 4}')  # as the first release saved it
    assert saved(TASKS, 5) == 4


def test_a_saved_result_serves_only_the_same_corpus(tmp_path):
    def saved(corpus, value):
        env = TaskEnv(TASKS, 1, 1, "0", tmp_path, map=None, corpus_hash=lambda: corpus)
        return env.once("n", lambda: value)

    assert [saved("a", 1), saved("a", 2), saved("b", 3)] == [1, 1, 3]


def test_grouped_can_leave_out_evidence_with_few_questions():
    env = TaskEnv(TASKS[:10], size=6, steps=1, seed="0", folder=None, map=None)  # groups of 3, 3, 2 and 2
    assert sorted(int(task.id) for task in grouped(1, env, min_size=3)) == [0, 1, 4, 5, 8, 9]
    with pytest.raises(UserError, match="no 4 questions share their evidence"):
        grouped(1, env, min_size=4)


def test_grouped_questions_come_together():
    runs = groupby(drawn(grouped, [1, 2, 3]), key=lambda task: task.supporting_ids)
    assert [len(list(run)) for _, run in runs] == [3] * 4
