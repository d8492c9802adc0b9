"""The central agent's specialists, the teacher that follows published steps, and chat demonstrations."""

import functools
import json

import pytest
import torch
import transformers
from common import TASK, FixedRetriever, make_config, metrics, play_script, tokenizer, train

from nanocapo import sft
from nanocapo.actions import tool_call
from nanocapo.data.layouts import published_steps
from nanocapo.errors import UserError
from nanocapo.methods import researcher
from nanocapo.model import tiny_model
from nanocapo.records import ACTION, Delegation, Passage, Task, read_episodes
from nanocapo.rollout import rollout
from nanocapo.run.monitor import episode_metrics
from nanocapo.runtime import Runtime

PLUGS = '''
batches = []

def shout(requests):
    batches.append(list(requests))
    return [request.upper() for request in requests]

async def crier(task, env):
    """Says it louder."""
    env.notes["batches"] = batches
    return await env.batched(shout, task)

async def mute(task, env):
    return ""

async def lookup(query: str, env) -> str:
    """Look it up."""
    return (await env.search(query))[0].text
'''
FINISH = tool_call("finish", answer="Ozma")
OZ = FixedRetriever([Passage("1", "Oz", "Ozma rules.")])


@pytest.fixture
def plugs(tmp_path):
    (tmp_path / "plugs.py").write_text(PLUGS)
    return tmp_path / "plugs.py"


def central(**arguments):
    return make_config(harness={"name": "central", **arguments}, budget={"reply": 99})


def on_action(call):
    return "".join(piece for piece, route in zip(call.pieces, call.routes) if route == ACTION)


def test_a_third_specialist_is_a_file_and_a_line_of_config():
    config = central(specialists={"verifier": "examples/verifier.py:verifier"}, researcher="lookup")
    replies = [
        tool_call("delegate", agent=name, task="Oz") for name in ("researcher", "verifier", "verifier")
    ]
    episode = play_script(config, [*replies, FINISH], retriever=OZ)
    assert "verifier: Checks a claim against the library." in episode.calls[0].messages[0]["content"]
    assert [call.session for call in episode.calls if not call.trained] == ["verifier-2", "verifier-3"]
    row = episode_metrics([episode])
    assert (row["delegations/researcher"], row["delegations/verifier"], row["reward"]) == (1, 2, 1)


def test_tags_name_the_specialists_and_are_on_the_action_route(plugs):
    config = central(
        tags=True, prompt="Lead.", specialists={"researcher": f"{plugs}:crier", "reporter": None}
    )
    episode = play_script(config, ["<researcher>oz</researcher>", "<finish>Ozma</finish>"])
    system, memory = (message["content"] for message in episode.calls[1].messages)
    assert system == "Lead.\n<researcher>task</researcher>: Says it louder.\n<finish>answer</finish>"
    assert memory == "Who governs Oz?\n[1] report: (oz) OZ\n"
    assert (episode.answer, episode.delegations) == ("Ozma", [Delegation("researcher", "oz", "OZ")])
    assert on_action(episode.calls[1]) == "finishfinish"


def test_a_model_of_ones_own_gets_one_batch_and_each_request_once(plugs):
    async def teacher(task, episode, turn, env):
        return f"<researcher>{task.question}</researcher>"

    runtime = Runtime(central(tags=True, turns=2, specialists={"researcher": f"{plugs}:crier"}))
    episodes = rollout(runtime, [Task(q, q, ["x"]) for q in "ab"], "key", samples=3, teacher=teacher)
    assert episodes[0].notes["batches"] == [["a", "b"]]
    assert [episode.delegations[1].report for episode in episodes] == list("AAABBB")


def test_a_specialist_needs_a_docstring(plugs):
    with pytest.raises(UserError, match="mute has no docstring"):
        Runtime(central(specialists={"mute": f"{plugs}:mute"}))


def test_a_tool_may_take_env(plugs):
    config = make_config(roles={"central": {"tools": [f"{plugs}:lookup"]}})
    episode = play_script(config, [tool_call("lookup", query="Oz"), FINISH], retriever=OZ)
    assert "[1] lookup: Ozma rules." in episode.calls[1].messages[1]["content"]
    assert "lookup(query: string): Look it up." in Runtime(config).policy.chat.decode(
        episode.calls[0].prompt_ids
    )


def test_the_reader_answers_a_batch_as_it_answers_each_prompt_alone(tmp_path):
    words = transformers.AutoTokenizer.from_pretrained(tiny_model(), pad_token=tokenizer().eos_token)
    shape = {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2, "initializer_factor": 4.0}
    ids = {"pad_token_id": words.pad_token_id, "decoder_start_token_id": words.pad_token_id}
    torch.manual_seed(0)
    config = transformers.T5Config(vocab_size=len(words), **shape, **ids)
    model = transformers.T5ForConditionalGeneration(config).eval()
    model.save_pretrained(tmp_path)
    words.save_pretrained(tmp_path)

    prompts = ["Who rules the land of Oz?", "Who?", "1 2 3 4 5 6 7 8 9 10 11 12", "Ozma", "Why not?", "Oz is"]
    alone = [model.generate(**words(prompt, return_tensors="pt"), max_new_tokens=12)[0] for prompt in prompts]
    expected = [words.decode(reply, skip_special_tokens=True).strip() for reply in alone]
    assert len(set(expected)) > 3
    reader = (str(tmp_path), torch.device("cpu"), torch.float32)
    assert researcher.answers([(reader, prompt) for prompt in prompts]) == expected


def test_the_reader_sees_the_start_of_each_hit_that_is_near_the_best(monkeypatch):
    monkeypatch.setattr(researcher, "answers", lambda requests: [prompt for _, prompt in requests])
    config = make_config(harness="researcher.py:one_search")
    hits = [Passage("a", "Oz", "x " * 200, 2.0), Passage("b", "Ev", "y", -3.0), Passage("c", "Ix", "z", -3.5)]
    prompt = play_script(config, [], retriever=FixedRetriever(hits)).answer
    assert prompt == f"Oz:{' x' * 90}\nEv: y\nQuestion: {TASK.question}\nAnswer:"
    assert play_script(config, [], retriever=FixedRetriever([])).answer == "Nothing was found."


CHAIN = {"evidences": [["Oz", "ruler", "Ozma"], ["Ozma", "father", "Pastoria"]]}
DECOMPOSED = [
    {"question": "Oz >> ruler", "answer": "Ozma"},
    {"question": "Who raised #1?", "answer": "Mombi"},
]


def test_published_steps():
    assert published_steps(Task("", "", [], extra=CHAIN)) == [
        ("What is the ruler of Oz?", "Ozma"),
        ("What is the father of #1?", "Pastoria"),
    ]
    steps = published_steps(Task("", "", [], extra={"question_decomposition": DECOMPOSED}))
    assert [question for question, _ in steps] == ["What is the ruler of Oz?", "Who raised #1?"]
    assert published_steps(TASK) == []


@pytest.mark.parametrize(
    ("gold", "answer"), [("Pastoria", "WHAT IS THE FATHER OF WHAT IS THE RULER OF OZ??"), ("yes", "yes")]
)
def test_the_steps_teacher_fills_in_what_was_really_reported(gold, answer, plugs):
    runtime = Runtime(central(tags=True, specialists={"researcher": f"{plugs}:crier"}))
    [episode] = rollout(runtime, [Task("q", "?", [gold], extra=CHAIN)], "key", teacher=sft.steps)
    assert episode.delegations[1].task == "What is the father of WHAT IS THE RULER OF OZ??"
    assert episode.answer == answer


def test_only_musiques_chains_are_asked_whole(plugs):
    runtime = Runtime(central(tags=True, specialists={"researcher": f"{plugs}:crier"}))
    teacher = functools.partial(sft.steps, whole=1.0)
    tasks = [Task("m", "Whole?", [DECOMPOSED[-1]["answer"]], extra={"question_decomposition": DECOMPOSED})]
    tasks += [Task("w", "Whole?", [CHAIN["evidences"][-1][-1]], extra=CHAIN)]
    episodes = rollout(runtime, tasks, "key", teacher=teacher)
    assert [episode.delegations[0].task == "Whole?" for episode in episodes] == [True, False]


def test_without_steps_that_teacher_follows_gold_evidence():
    runtime = Runtime(central(tags=True, researcher="lookup"))
    runtime.retriever = OZ
    task = Task("q", "Who governs Oz?", ["Ozma"], supporting_titles=["Oz"])
    [episode] = rollout(runtime, [task], "key", teacher=sft.steps)
    assert [call.text for call in episode.calls] == ["<researcher>Oz</researcher>", "<finish>Ozma</finish>"]


ASKED = {"role": "user", "content": [{"type": "text", "text": "Who governs Oz?"}]}
CALL = {"id": "1", "type": "function", "function": {"name": "delegate", "arguments": '{"task": "Oz"}'}}
CALLED = {"role": "assistant", "content": None, "tool_calls": [CALL]}
RESULT = {"role": "tool", "tool_call_id": "1", "content": "Ozma rules."}
ANSWERED = {"role": "assistant", "content": "Ozma"}


def learn_from(row, folder, *overrides):
    (folder / "demos.jsonl").write_text(json.dumps(row))
    settings = ["stages.rl=null", "data.test=null", "steps=1", "budget.reply=2", *overrides]
    train("smoke", *settings, f"demonstrations.file={folder}/demos.jsonl", f"out={folder}/run")
    return read_episodes(folder / "run/warm/episodes")[0]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [ASKED, CALLED, RESULT, ANSWERED]},
        {"prompt": [ASKED], "completion": [CALLED, RESULT, ANSWERED]},
        {"messages_and_choices": [ASKED, {"index": 0, "message": CALLED}, RESULT, {"message": ANSWERED}]},
    ],
    ids=["OpenAI", "TRL", "ART"],
)
def test_each_assistant_turn_of_a_chat_is_trained_whole_after_the_messages_before_it(row, tmp_path):
    first, second = learn_from(row, tmp_path).calls
    decode = tokenizer().decode
    assert decode(first.sampled_ids) == tool_call("delegate", task="Oz") + "<|im_end|>"
    assert decode(second.sampled_ids) == "Ozma<|im_end|>"
    assert "Ozma rules." in decode(second.prompt_ids) and "Who governs Oz?" in decode(first.prompt_ids)
    assert (on_action(first), on_action(second)) == ("delegate", "")
    assert metrics(tmp_path / "run")[0]["grad_norm"] > 0


def test_a_turn_of_weight_0_is_only_context(tmp_path):
    [call] = learn_from({"messages": [ASKED, CALLED | {"weight": 0}, RESULT, ANSWERED]}, tmp_path).calls
    assert call.text == "Ozma"


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"text": "Hi"}, "is no conversation"),
        ({"messages": [ASKED, ANSWERED | {"content": "7" * 2000}]}, "over 1024"),
    ],
)
def test_a_row_that_cannot_be_trained_is_named(row, words, tmp_path):
    with pytest.raises(UserError, match=f"demos.jsonl.*{words}"):
        learn_from(row, tmp_path)
