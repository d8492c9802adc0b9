"""The multi-hop recipe: its harness, its baselines, its split and its command."""

import asyncio
import functools
import json
import socket
from dataclasses import replace
from types import SimpleNamespace

import multihop_baselines
import multihop_data
import multihop_recipe
import pytest
import transformers
from common import LOT, FixedRetriever, call_main, make_config, metrics, play_script, run_script, tokenizer

from nanocapo.config import load_stages
from nanocapo.data.tasks import TaskEnv
from nanocapo.errors import UserError
from nanocapo.methods import multihop
from nanocapo.records import Passage, Task, read_episodes
from nanocapo.rollout import rollout
from nanocapo.runtime import Runtime
from nanocapo.storage import write_json

FILM = Passage("f", "Grey Harbour", "Grey Harbour is a film by Ines Varga, shot in Tollin.")
PAGES = [FILM, *(Passage(str(n), f"Page {n}", "Text.") for n in range(5))]
TASK = Task("q", "Where was the director of Grey Harbour born?", ["Pell"], supporting_ids=["f", "1"])


def config():
    return make_config(harness="multihop.py:searcher", reward="evidence", budget={"reply": 99})


def queries(episode):
    return [search.query for search in episode.searches]


def test_a_query_joins_the_open_words_of_the_question_and_more_repeats_it():
    replies = ["<search> Ines Varga</search>", "<more></more>"]
    episode = play_script(config(), replies, TASK, retriever=FixedRetriever(PAGES))
    assert queries(episode) == [TASK.question, *["where was the director of born [[Ines Varga]]"] * 2]
    assert [call.process_reward for call in episode.calls] == [0, 0.5]


@pytest.mark.parametrize(
    "reply", ["nonsense", "<search>nothing</search>", "<search>a b c d e f g h</search>"]
)
def test_every_episode_fetches_three_different_passages(reply):
    library = FixedRetriever(lambda query: [] if "nothing" in query else PAGES)
    episode = play_script(config(), [reply] * 2, TASK, retriever=library)
    assert [p.id for search in episode.searches for p in search.passages] == ["f", "0", "1"]
    assert not any(query.endswith("h]]") for query in queries(episode))


def test_the_teacher_and_the_rule_agree_and_use_no_label():
    def played(runtime, task, teacher=None):
        runtime.retriever = FixedRetriever(PAGES)
        return queries(rollout(runtime, [task], "key", teacher=teacher, score=False)[0])

    async def teacher(*arguments):
        return await multihop.teacher(*arguments, rules=["all_read", "asked"], explore=0)

    expected = [TASK.question, *["where was the director of born [[Ines Varga Tollin]]"] * 2]
    unlabelled = replace(TASK, answers=[], supporting_ids=[])
    by_rule = multihop_baselines.with_rules(config(), ["all_read", "asked"])
    assert played(by_rule, unlabelled) == played(Runtime(config()), unlabelled, teacher) == expected


@pytest.mark.parametrize(
    ("text", "links"),
    [
        ("Romeo was born in Rome, not in New York.", ["Romeo", "Rome", "New York"]),
        ("From New York to York, and back to NEW YORK.", ["New York", "York", "NEW YORK"]),
        ("A house doctor wrote House.", ["House"]),
        ("Romeos in a house.", []),
    ],
)
def test_links_are_whole_capitalised_mentions_of_pages(text, links):
    async def search(query, k):
        return [Passage(title, title, "") for title in ("York", "New York", "Rome", "Romeo", "House (film)")]

    assert asyncio.run(multihop.find_links(text, SimpleNamespace(search=search))) == links


def test_the_link_teacher_searches_for_whole_names_that_have_a_page_and_uses_no_label():
    film = Passage(
        "f", "Grey Harbour", "Grey Harbour, by Ines Varga, was shot in Tollin, North Pell by Ann Roe."
    )
    titles = ["Tollin", "Ann Roe (painter)", "Tollin, North Pell", "Shot"]
    runtime = Runtime(config())
    runtime.retriever = FixedRetriever([film, *(Passage(title, title, "Text.") for title in titles)])
    unlabelled = replace(TASK, answers=[], supporting_ids=[])

    def searched(explore, samples):
        teacher = functools.partial(multihop.link_teacher, explore=explore)
        episodes = rollout(runtime, [unlabelled], "key", samples=samples, teacher=teacher, score=False)
        return {tuple(query.partition("[[")[2] for query in queries(episode)[1:]) for episode in episodes}

    in_order = ("Tollin, North Pell]]", "Ann Roe]]")
    assert searched(explore=0, samples=2) == {in_order}
    assert searched(explore=1, samples=12) == {in_order, in_order[::-1]}


def test_the_rule_is_given_the_view_of_the_policy():
    short_sighted = make_config(harness={"name": "multihop.py:searcher", "view": 7}, budget={"reply": 99})
    episode = play_script(short_sighted, ["<more></more>"] * 2, TASK, retriever=FixedRetriever(PAGES))
    assert "by Ines\n" in episode.calls[0].messages[1]["content"]

    runtime = multihop_baselines.with_rules(short_sighted, ["all_read"])
    runtime.retriever = FixedRetriever(PAGES)
    [episode] = rollout(runtime, [TASK], "key", score=False)
    assert queries(episode)[1].endswith("[[Ines]]")


DIRECTOR = Passage("d", "Ines Varga", "A daughter of Otto Lind, she studied with Ann Roe in Pell.")
CHAIN = [FILM, DIRECTOR, *(Passage(name, name, "Text.") for name in ("Otto Lind", "Ann Roe"))]


def with_later_view(words):
    return make_config(harness={"name": "multihop.py:searcher", "later_view": words}, budget={"reply": 99})


@pytest.mark.parametrize(("words", "shown"), [(0, "Ines Varga"), (5, "Ines Varga: A daughter of Otto Lind,")])
def test_the_policy_sees_the_opening_of_a_later_passage(words, shown):
    replies = ["<more></more>"] * 2
    episode = play_script(with_later_view(words), replies, TASK, retriever=FixedRetriever(CHAIN))
    assert episode.calls[1].messages[-1]["content"] == shown


@pytest.mark.parametrize(
    ("words", "rule", "name"),
    [
        (5, "all_latest", "Otto Lind"),
        (30, "all_latest", "Otto Lind Ann Roe Pell"),
        (30, "latest", "Otto Lind"),
        (30, "all_read", "Tollin"),
        (0, "latest", "Ines Varga"),  # with no name in view, the last query is asked again
    ],
)
def test_a_rule_reads_as_much_of_the_latest_passage_as_the_policy(words, rule, name):
    runtime = multihop_baselines.with_rules(with_later_view(words), ["read", rule])
    runtime.retriever = FixedRetriever(CHAIN)
    [episode] = rollout(runtime, [TASK], "key", score=False)
    assert queries(episode)[2].endswith(f"[[{name}]]")


def test_the_link_teacher_follows_a_link_in_a_later_passage():
    runtime = Runtime(with_later_view(5))
    runtime.retriever = FixedRetriever(CHAIN)
    teacher = functools.partial(multihop.link_teacher, explore=0)
    [episode] = rollout(runtime, [TASK], "key", teacher=teacher, score=False)
    assert [query.partition("[[")[2] for query in queries(episode)[1:]] == ["Ines Varga]]", "Otto Lind]]"]


def test_the_link_teacher_follows_no_link_in_a_bare_title():
    runtime = Runtime(with_later_view(0))
    book = Passage("b", "Letters (Otto Lind book)", "Text.")
    runtime.retriever = FixedRetriever([FILM, book, *CHAIN[2:]])
    teacher = functools.partial(multihop.link_teacher, explore=0)
    [episode] = rollout(runtime, [TASK], "key", teacher=teacher, score=False)
    assert episode.calls[1].text.startswith("<more>")


def without_head_start():
    harness = {"name": "multihop.py:searcher", "head_start": False}
    return make_config(harness=harness, reward="evidence", budget={"reply": 99})


@pytest.mark.parametrize(
    ("reply", "query"),
    [
        ("<more></more>", TASK.question),
        ("<search> Grey Harbour</search>", "where was the director of grey harbour born [[Grey Harbour]]"),
    ],
)
def test_without_a_head_start_the_policy_fetches_and_is_credited_with_every_passage(reply, query):
    replies = [reply, "<search> Ines Varga</search>"]
    episode = play_script(without_head_start(), replies, TASK, retriever=FixedRetriever(PAGES))
    assert queries(episode) == [query, "where was the director of born [[Ines Varga]]"]
    assert [passage.id for passage in episode.passages] == ["f", "0"]
    assert [call.process_reward for call in episode.calls] == [0.5, 0]

    first, second = ([message["content"] for message in call.messages[1:]] for call in episode.calls)
    assert first == [TASK.question]
    assert second == [f"Grey Harbour: {FILM.text}\n\n{TASK.question}"]  # whichever reply found it


def test_without_a_head_start_the_baselines_and_the_teacher_fetch_two_passages_too():
    def played(runtime, teacher=None):
        runtime.retriever = FixedRetriever(PAGES)
        [episode] = rollout(runtime, [TASK], "key", teacher=teacher, score=False)
        assert len(episode.passages) == 2
        return [query.partition("[[")[2] for query in queries(episode)]

    rules = ["asked", "read"]
    names = ["Grey Harbour]]", "Ines Varga]]"]
    teacher = functools.partial(multihop.teacher, rules=rules, explore=0)
    assert played(multihop_baselines.with_one_search(without_head_start())) == [""]
    assert played(multihop_baselines.with_rules(without_head_start(), rules)) == names
    assert played(Runtime(without_head_start()), teacher) == names


def test_the_link_teacher_asks_for_more_on_its_share_of_turns():
    runtime = Runtime(without_head_start())
    runtime.retriever = FixedRetriever(CHAIN)
    teacher = functools.partial(multihop.link_teacher, more=0.25)
    episodes = rollout(runtime, [TASK], "key", samples=200, teacher=teacher, score=False)
    asked_for_more = [call.text.startswith("<more>") for episode in episodes for call in episode.calls]
    assert sum(asked_for_more) == pytest.approx(100, abs=26)  # three standard deviations


@pytest.mark.parametrize(
    ("evidence", "kept"), [(["abc", "ab", "bc", "de", "axy", "xz"], ["ab", "de", "xz"]), (["", ""], ["", ""])]
)
def test_distinct_questions_have_most_of_their_evidence_to_themselves(evidence, kept, tmp_path):
    tasks = [Task(titles, "Who?", ["x"], supporting_titles=list(titles)) for titles in evidence]
    env = TaskEnv(tasks, size=2 * len(kept), steps=1, seed="", folder=tmp_path, map=None)
    assert sorted(task.id for task in multihop.distinct(1, env)) == sorted(2 * kept)


def test_the_search_for_a_rule_finds_a_plan_that_starts_badly():
    gains = {"a": 0.3, "b": 0.2, "c": 0.1, "cb": 0.4, "aa": 0.2, "cba": 0.3, "aaa": 0.2}

    def recall(plan):
        return sum(gains.get("".join(plan[:turn]), 0) for turn in range(1, len(plan) + 1))

    assert multihop_baselines.best_plan("abc", 3, recall) == ("c", "b", "a")  # 0.8, where a, a, a has 0.7


@pytest.mark.parametrize("setting", ["harness.view=30", "retriever.title_depth=5", "data.sample=9"])
def test_a_setting_that_only_one_arm_would_get_is_refused(setting):
    assert multihop_recipe.shared_config([setting]) != multihop_recipe.shared_config([])
    with pytest.raises(UserError, match="the stages differ in"):
        multihop_recipe.shared_config([f"stages.rl.{setting}"])


def test_no_test_question_shares_evidence_with_a_training_one():
    chained = [Task(f"c{n}", f"C{n}?", ["x"], supporting_ids=[f"p{n}", f"p{n + 1}"]) for n in range(50)]
    paired = [Task(f"t{n}", f"T{n}?", ["x"], supporting_ids=[f"s{n // 2}"]) for n in range(150)]
    train, test = multihop_data.split(chained + paired)
    assert (len(train), len(test)) == (160, 40)
    assert not {id for t in train for id in t.supporting_ids} & {id for t in test for id in t.supporting_ids}
    assert multihop_data.split(paired + chained) == (train, test)


def test_a_file_with_no_paragraphs_is_refused(tmp_path):
    (tmp_path / "q.csv").write_text("question,answer\nWho?,Ozma\n")
    with pytest.raises(UserError, match="has no paragraphs"):
        multihop_data.data_overrides(str(tmp_path / "q.csv"), tmp_path / "data")
    assert not (tmp_path / "data").exists()


def write_questions_and_reader(tmp_path):
    rows = []
    for name in ("Alder", "Birch", "Cedar", "Damson", "Elm"):
        film, person = f"{name} Bay", f"Ann {name}son"
        row = {"_id": name, "question": f"Where was the maker of {film} born?", "answer": "Pell"}
        row["context"] = [[film, [f"{film} is by {person}."]], [person, [f"{person} was born in Pell."]]]
        rows.append(row | {"supporting_facts": [[film, 0], [person, 0]]})
    (tmp_path / "hotpot.json").write_text(json.dumps(rows))
    shape = transformers.T5Config(vocab_size=768, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    shape.decoder_start_token_id = 0
    transformers.T5ForConditionalGeneration(shape).save_pretrained(tmp_path / "reader")
    words = tokenizer()
    words.pad_token = words.eos_token
    words.save_pretrained(tmp_path / "reader")


def test_prepared_files_are_not_taken_for_those_of_a_changed_source(tmp_path):
    write_questions_and_reader(tmp_path)
    source = tmp_path / "hotpot.json"
    multihop_data.data_overrides(str(source), tmp_path / "data")
    (tmp_path / "data/corpus.jsonl").rename(tmp_path / "data/corpus.jsonl.gz")
    (tmp_path / "data/corpus.jsonl.bak").touch()
    assert multihop_data.data_overrides(str(source), tmp_path / "data")[-1].endswith('corpus.jsonl.gz"')
    source.write_text(json.dumps(json.loads(source.read_text())[:4]))
    with pytest.raises(UserError, match="has changed since"):
        multihop_data.data_overrides(str(source), tmp_path / "data")


def test_arms_that_searched_different_corpora_are_not_compared(tmp_path):
    arms = {multihop_baselines.ONE_SHOT: tmp_path / "new", "RL": tmp_path / "old"}
    for folder in arms.values():
        setup = {"retriever": {"corpus": folder.name}}
        write_json(folder / "summary.json", {"setup": setup})
    with pytest.raises(UserError, match=r"the corpus has changed since .*old was scored"):
        multihop_recipe.check_same_index(arms)


def test_the_command_trains_tables_and_goes_on_where_it_stopped(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(multihop_baselines, "RULES", ("asked", "read"))
    write_questions_and_reader(tmp_path)
    out = tmp_path / "out"
    arguments = [
        tmp_path / "hotpot.json",
        "model=tiny",
        "group_size=2",
        "budget.reply=40",
        "loss.entropy=0.01",
    ]
    arguments += ["--out", out, "--reader", tmp_path / "reader"]
    call_main(multihop_recipe, *arguments)
    said = capsys.readouterr().out
    table, before = (out / "table.md").read_text(), metrics(out / "seed-0")
    assert table in said and (out / "curve.png").exists()
    assert table.count("| 2.00 |") >= 4 and "| best fixed rule | 1.000 |" in table
    call_main(multihop_recipe, *arguments)
    assert table in capsys.readouterr().out
    assert metrics(out / "seed-0") == before and [row["stage"] for row in before] == ["warm"] * 2 + ["rl"] * 2


def test_the_s3_command_serves_its_generator_and_gives_it_each_arms_passages(tmp_path):
    write_questions_and_reader(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as free:
        url = f"http://127.0.0.1:{free.getsockname()[1]}/v1"
    out = tmp_path / "out"
    arguments = [tmp_path / "hotpot.json", "--out", out, "model=tiny", "budget.reply=40"]
    arguments += ["steps=1", "batch_size=2", "group_size=2", "demonstrations.tasks=2"]
    arguments += [f"stages.rl.reward={LOT}"]  # a random searcher gains nothing
    arguments += [f"stages.rl.roles.generator={{url: '{url}', model: {tmp_path / 'reader'}}}"]
    said = run_script("benchmarks/s3_recipe.py", *arguments, "--seeds", "0").stdout
    assert (out / "table.md").read_text() in said and (out / "curve.png").exists()

    def read_by_generator(arm):
        [episode] = read_episodes(out / "seed-0" / arm / "episodes")
        [call] = [call for call in episode.calls if call.role == "generator"]
        passages = call.messages[-1]["content"].partition("\n\nQuestion: ")[0]
        return episode, [line.partition(":")[0] for line in passages.splitlines()]

    for arm in ("s3/rag", "s3/warm", "rl/eval"):
        episode, titles = read_by_generator(arm)
        assert titles == [passage.title for passage in episode.passages] and len(titles) == 3
    episode, titles = read_by_generator("s3/gold")
    name = episode.task_id
    assert titles == [f"{name} Bay", f"Ann {name}son"]
    assert "value_loss" in metrics(out / "seed-0")[-1]


def test_the_ramp_and_s3_configs_keep_the_short_recipes_stages():
    recipe = load_stages("multihop_short", ["out=x"])
    after_ramp = load_stages("multihop_ramp", ["out=x"])
    assert list(after_ramp) == ["ramp_sft", "ramp_rl", "warm", "rl"]
    assert after_ramp["warm"] == recipe["warm"].model_copy(update={"model": "stage:ramp_rl"})
    assert after_ramp["rl"] == recipe["rl"]
    assert load_stages("multihop_s3", ["out=x"])["warm"] == recipe["warm"]
