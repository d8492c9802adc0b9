"""Each method on a small task where it must work. CAPO's is in test_update.py, with its gradients.

The warm start's teacher tosses a coin for the query, so only the method's own reward can show the right one.
"""

import json
import re
from statistics import fmean

from common import metrics, train
from servers import openai_mock

COIN_TEACHERS = """
import random

coin = random.Random(0)


async def for_s3(task, episode, turn, env):
    if len(episode.searches) == 1:
        return f"<query>{coin.choice(['north', 'south'])}</query>"
    return "<search_complete>True</search_complete>"


async def for_ramp(task, episode, turn, env):
    if not episode.searches:
        return f"<search>{coin.choice(['north', 'south'])}</search>"
    return f"<answer>{episode.searches[0].passages[0].text.split()[-1]}</answer>"
"""
CORPUS = [
    {"id": "decoy", "title": "Notice", "text": "Nobody knows who rules or who built anything"},
    {"id": "n", "title": "North", "text": "north Ozma"},
    {"id": "s", "title": "South", "text": "south Glinda"},
]


def learn(folder, questions, teacher, rl, **settings):
    """The metrics of RL's steps, after a warm start."""
    (folder / "teachers.py").write_text(COIN_TEACHERS)
    for name, rows in (("corpus", CORPUS), ("train", questions)):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    demonstrations = {
        "teacher": f"{folder}/teachers.py:{teacher}",
        "min_reward": None,
        "tasks": 8,
        "samples": 8,
    }
    warm = {"kind": "sft", "steps": 60, "batch_size": 4, "reward": "em", "demonstrations": demonstrations}
    config = {
        "model": "tiny",
        "precision": "fp32",
        "out": str(folder / "run"),
        "data": {"train": str(folder / "train.jsonl"), "corpus": str(folder / "corpus.jsonl")},
        "budget": {"reply": 12},
        "stages": {"warm": warm | {"optim": {"lr": 1e-2, "warmup": 4, "decay": "linear"}}, "rl": rl},
    }
    (folder / "config.yaml").write_text(json.dumps(config | settings))
    train(folder / "config.yaml")
    return metrics(folder / "run", "rl")


def mean(rows, name):
    return fmean(row[name] for row in rows)


def test_ppo_on_gain_beyond_rag_finds_the_query_that_helps_the_generator(tmp_path):
    def copy_a_name(request):
        return " ".join(re.findall("Ozma|Glinda", request["messages"][-1]["content"])) or "unknown"

    questions = [{"id": n, "question": f"Who rules {n}?", "answer": "Ozma"} for n in range(16)]
    rl = {"steps": 16, "batch_size": 16, "group_size": 1, "critic": {"lr": 3e-3}, "optim": {"lr": 2e-3}}
    rl |= {"reward": "s3.py:gain", "tasks": {"name": "s3.py:rag_misses", "rag_k": 1}}
    harness = {"name": "s3.py:searcher", "k": 1, "rag_k": 1, "turns": 1}
    with openai_mock(copy_a_name) as generator:
        roles = {"generator": {"url": generator.url, "model": "m"}}
        rows = learn(tmp_path, questions, "for_s3", rl, harness=harness, roles=roles)
    assert mean(rows, "reward/baseline") == 0
    assert rows[0]["reward"] < 0.7 and mean(rows[-4:], "reward") > 0.8


def test_dapo_on_masked_spans_finds_the_search_that_fills_them(tmp_path):
    task = {"answer": "Glinda", "masks": ["Glinda"]}
    questions = [task | {"id": n, "question": f"Tower {n} was built by [mask]."} for n in range(8)]
    rl = {"steps": 16, "batch_size": 2, "group_size": 8, "refills": 1, "optim": {"lr": 2e-3}}
    rl |= {"reward": "ramp.py:reward", "tasks": "ramp.py:curriculum", "loss": {"clip_high": 0.28}}
    rows = learn(tmp_path, questions, "for_ramp", rl, harness={"name": "ramp.py:fill", "k": 1, "turns": 2})
    assert rows[0]["reward/spans"] < 0.7 and mean(rows[-4:], "reward/spans") > 0.8
