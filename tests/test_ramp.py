"""RAMP's tasks, reward and curriculum, and DAPO's dynamic sampling."""

import asyncio
import json
from dataclasses import asdict

import pytest
import torch
from common import (
    FixedRetriever,
    call_main,
    make_call,
    make_config,
    metrics,
    play_script,
    save_random_model,
    stock_logprobs,
    stock_model,
    train,
)
from servers import openai_mock

from nanocapo import data, ramp
from nanocapo.config import Data
from nanocapo.errors import UserError
from nanocapo.harness import conversation
from nanocapo.records import Episode, Passage, Task, read_episodes
from nanocapo.run.scores import score_predictions
from nanocapo.runtime import LocalModel
from nanocapo.storage import read_rows

TEXT = (
    "Tolmar Bridge was built by Edwin Carrow in 1887. It crosses the Aldwen River near the town of Brisket."
)
BRIDGE = Passage("b", "Tolmar Bridge", TEXT)
SPANS = ["Edwin Carrow", "1887", "Aldwen River", "Brisket"]


def score(answer, status="ok", **options):
    task = Task("t", "?", ["Edwin Carrow; 1887"], extra={"masks": ["Edwin Carrow", "1887"]})
    return asyncio.run(ramp.reward(task, Episode("t", "?", status=status, answer=answer), None, **options))


@pytest.mark.parametrize(("words", "penalty"), [(0, 0), (4, 0), (8, 0.2), (16, 0.4), (64, 0.8), (999, 0.8)])
def test_the_length_penalty(words, penalty):
    assert ramp.length_penalty("word " * words, ["two words"]) == pytest.approx(penalty)


def test_the_reward_is_half_format_and_half_answer():
    assert score("Edwin Carrow; 1887")["total"] == 1
    assert score("Carrow; 1887") == {
        "format": 1,
        "recall": 0.75,
        "spans": 0.5,
        "answer": 0.75,
        "total": 0.875,
    }
    assert score("1887; Edwin Carrow")["total"] == 0.5  # spans are scored in order
    assert score("", "malformed")["total"] == 0
    padded = "Edwin Carrow; 1887" + " word" * 9  # 12 words against 3: twice the free length
    assert score(padded)["total"] == pytest.approx(0.9)
    assert asyncio.run(_recall(padded)) == 1


async def _recall(answer):
    task = Task("t", "?", ["Edwin Carrow"])  # a downstream question
    return (await ramp.reward(task, Episode("t", "?", answer=answer), None, answer="recall"))["total"]


def test_a_task_hides_its_spans_and_restores_to_its_passage():
    counts = set()
    for seed in range(40):
        row = ramp.make_task(BRIDGE, [*SPANS, "1887", "Tolmar", "not in the text"], seed)
        assert len(set(row["masks"])) == row["question"].count("[mask]") == int(row["dataset"][-1])
        assert not any(mask in row["question"] for mask in row["masks"])
        assert row["question"].replace("[mask]", "{}").format(*row["masks"]).endswith(TEXT)
        counts.add(len(row["masks"]))
    assert counts == {1, 2, 3, 4}


def test_perplexity_masking_takes_the_most_surprising_span(tmp_path):
    path = save_random_model(tmp_path)
    chat, model, expected = LocalModel(path, make_config()).chat, stock_model(path), []
    for span in SPANS:
        prompt = conversation(ramp.CLOZE_PROMPT, f"{BRIDGE.title}\n{TEXT.replace(span, '[mask]')}")
        expected.append(-stock_logprobs(model, make_call(chat.prompt_ids(prompt), chat.encode(span))).mean())
    surprise = ramp.model_surprise(path)
    assert surprise(BRIDGE, [], SPANS) == pytest.approx(torch.stack(expected).tolist(), abs=0.1)  # maybe bf16
    by_length = ramp.make_task(
        BRIDGE, SPANS[1:], max_masks=1, surprise=lambda _, __, spans: [*map(len, spans)]
    )
    assert by_length["masks"] == ["Aldwen River"]


def test_generation_resumes_where_it_was_cut(tmp_path):
    whole, cut = tmp_path / "whole.jsonl", tmp_path / "cut.jsonl"
    call_main(ramp, "--corpus=toy:corpus?size=10", "--out", whole, "--limit=90")
    cut.write_bytes(whole.read_bytes()[:5000])
    call_main(ramp, "--corpus=toy:corpus?size=10", "--out", cut, "--limit=90")
    assert cut.read_bytes() == whole.read_bytes() and len(read_rows(whole)) == 90
    with pytest.raises(UserError, match="another corpus or options"):
        call_main(ramp, "--corpus=toy:corpus?size=10", "--out", cut, "--seed=1")
    assert cut.read_bytes() == whole.read_bytes()


def test_a_second_command_is_refused_on_the_same_output_only(tmp_path, monkeypatch):
    arguments = ["--corpus=toy:corpus?size=10", "--limit=3", "--out"]
    (tmp_path / "link.jsonl").symlink_to("a.jsonl")

    def start_others_then_write(args):
        monkeypatch.undo()
        for name in ("a.jsonl", "link.jsonl"):
            with pytest.raises(UserError, match="is writing to"):
                call_main(ramp, *arguments, tmp_path / name)
        call_main(ramp, *arguments, tmp_path / "b.jsonl")
        return ramp.write_tasks(args)

    monkeypatch.setattr(ramp, "write_tasks", start_others_then_write)
    call_main(ramp, *arguments, tmp_path / "a.jsonl")
    assert read_rows(tmp_path / "a.jsonl") == read_rows(tmp_path / "b.jsonl") != []


def test_spans_from_an_llm_are_checked_against_the_passage(tmp_path):
    corpus, out = tmp_path / "c.jsonl", tmp_path / "t.jsonl"
    corpus.write_text(json.dumps({"id": "b", "title": BRIDGE.title, "text": TEXT}))
    with openai_mock("1. **Brisket**\n2. Paris\n- Tolmar\n__import__('os')") as llm:
        call_main(
            ramp, "--corpus", corpus, "--out", out, "--llm-url", llm.url, "--llm-model=m", "--hide-source"
        )
    [row] = read_rows(out)
    assert (row["masks"], row["hidden_ids"]) == (["Brisket"], ["b"])


@pytest.fixture
def ramp_config(tmp_path):
    (tmp_path / "ramp.yaml").write_text(
        "model: tiny\ndata: {corpus: 'toy:corpus?size=10', train: 'ramp.py:from_corpus'}\n"
        "harness: ramp.py:fill\ntasks: ramp.py:curriculum\nreward: ramp.py:reward\n"
        "budget: {reply: 4}\nbatch_size: 3\ngroup_size: 2\n"
    )
    return tmp_path / "ramp.yaml"


def test_the_curriculum_rises_and_survives_a_resume(ramp_config, tmp_path, monkeypatch):
    def masks(run):
        files = sorted((tmp_path / run / "rl" / "episodes").iterdir())
        return [sorted({e.question.count("[mask]") for e in read_episodes(file)}) for file in files]

    def dies_at_step_4(step, env, real=ramp.curriculum):
        if step == 4:
            raise KeyboardInterrupt
        return real(step, env)

    settings = ["steps=6", "checkpoints.every=2", "loss.entropy=0.01"]
    train(ramp_config, *settings, f"out={tmp_path / 'a'}")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ramp, "curriculum", dies_at_step_4)
        train(ramp_config, *settings, f"out={tmp_path / 'b'}")
    train(ramp_config, *settings, f"out={tmp_path / 'b'}", "--resume")
    assert masks("a") == [[1], [1], [1], [2], [2], [2]]  # a toy passage has two facts
    assert read_episodes(tmp_path / "a/rl/episodes") == read_episodes(tmp_path / "b/rl/episodes")
    train(ramp_config, *settings, f"out={tmp_path / 'c'}", "tasks.order=mixed")
    assert [1, 2] in masks("c")


def test_a_hidden_source_is_never_returned():
    replies = ["<search>x</search>", "<answer>a</answer>"]
    library = FixedRetriever([Passage(name, "", name) for name in "abcd"])
    task = Task("t", "?", ["a"], extra={"hidden_ids": ["b"]})
    episode = play_script(make_config(harness="ramp.py:fill"), replies, task, retriever=library)
    assert [passage.id for passage in episode.searches[0].passages] == ["a", "c", "d"]


def test_refills_are_bounded_then_the_step_is_skipped(ramp_config, tmp_path):
    dapo = ["refills=2", "overlong={limit: 5, buffer: 4}", "steps=1"]
    with pytest.raises(UserError, match="made no update"):
        train(ramp_config, *dapo, f"out={tmp_path / 'run'}")
    [row] = metrics(tmp_path / "run")
    episodes = read_episodes(tmp_path / "run/rl/episodes")
    assert (row["refills"], row["skipped"], len(episodes)) == (2, 1, 3 * 3 * 2)
    assert [e.reward for e in episodes] == [-(len(e.calls[0].sampled_ids) - 1) / 4 for e in episodes]


def test_dynamic_sampling_trains_on_a_full_batch_of_varied_groups(ramp_config, tmp_path):
    (tmp_path / "coin.py").write_text(
        "async def toss(task, episode, env):\n    return episode.calls[0].sampled_ids[0] % 2"
    )
    train(ramp_config, "refills=9", "steps=1", f"reward={tmp_path}/coin.py:toss", f"out={tmp_path / 'run'}")
    episodes = read_episodes(tmp_path / "run/rl/episodes")
    assert len(episodes) > 6 and sum(e.calls[0].advantage != 0 for e in episodes) == 6


@pytest.mark.parametrize("joiner", [", ", ",", "/"])
def test_a_list_of_guesses_is_penalised(joiner):
    guesses = joiner.join("bcdefghi")  # eight words for one: log2(8 / 2) = 2
    assert ramp.length_penalty(guesses, ["b"]) == pytest.approx(0.4)
    assert ramp.length_penalty(guesses, ["b"], slack=8) == 0


def test_an_evaluation_parts_spans_at_a_semicolon_with_no_space():
    task = Task("t", "?", ["Paris; 1990"], extra={"masks": ["Paris", "1990"]})
    summary = score_predictions([task], [{"id": "t", "prediction": "Paris;1990"}], None)
    assert summary["em"] == summary["f1"] == 1


def test_a_limit_takes_a_sample_of_the_corpus(tmp_path):
    text = "The old mill was built by Edwin Carrow and it still grinds corn."
    passages = [Passage(str(number), "Mill", text) for number in range(400)]
    (tmp_path / "c.jsonl").write_text("\n".join(json.dumps(asdict(passage)) for passage in passages))
    call_main(ramp, "--corpus", tmp_path / "c.jsonl", "--out", tmp_path / "out.jsonl", "--limit", 40)
    for rows in (list(ramp.from_corpus(passages, limit=40)), read_rows(tmp_path / "out.jsonl")):
        numbers = {int(row["passage_id"]) for row in rows}
        assert len(numbers) == 40 and 10 < sum(number >= 200 for number in numbers) < 30
    assert sorted(int(p.id) for p in ramp.shuffled(lambda: passages, 0, chunk=100)) == list(range(400))


def test_a_task_names_its_passage_as_a_run_with_the_same_chunks_will(tmp_path):
    (tmp_path / "mill.txt").write_text(
        "It grinds corn. " * 4 + "The mill was built by Edwin Carrow long ago."
    )
    arguments = ["--corpus", tmp_path / "mill.txt", "--out", tmp_path / "out.jsonl", "--hide-source"]
    call_main(ramp, *arguments, "--chunk-words", 12)
    [task] = read_rows(tmp_path / "out.jsonl")
    assert task["hidden_ids"] == ["mill.txt#1"]
    with pytest.raises(UserError, match="another corpus or options"):
        call_main(ramp, *arguments)


def test_a_new_process_reads_the_corpus_again_only_if_it_has_changed(tmp_path, monkeypatch):
    def questions():
        monkeypatch.setattr(data, "_last_made", {})
        return data.load_data(Data(train="ramp.py:from_corpus", corpus=str(corpus))).train

    corpus = tmp_path / "corpus.jsonl"
    corpus.write_text('{"id": "a", "title": "Mill", "text": "The mill by the river was built in 1854."}\n')
    first = questions()
    with monkeypatch.context() as patch:
        patch.setattr(data, "read_passages", None)
        assert questions() == first
    corpus.write_text(corpus.read_text().replace("1854", "1902"))
    assert [task.answers for task in first + questions()] == [["1854"], ["1902"]]


def test_a_wrapper_of_our_task_maker_is_the_users_own_and_stays_off_the_disk(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(
        "import functools, os\n"
        "from nanocapo.ramp import from_corpus\n"
        "@functools.wraps(from_corpus)\n"
        "def mine(passages):\n"
        "    return [{'question': os.environ['QUESTION'], 'answer': 'a'}]\n"
    )
    settings = Data(train=f"{tmp_path}/mine.py:mine", corpus="toy:corpus")
    for question in ("First?", "Second?"):
        monkeypatch.setattr(data, "_last_made", {})
        monkeypatch.setenv("QUESTION", question)
        assert [task.question for task in data.load_data(settings).train] == [question]
