"""Reading configs, and running every config and example that ships."""

import logging
import os
import re
import subprocess
import sys

import pytest
import torch
import transformers
from common import HOME, LOT, make_config, metrics, play_script, run_script, train
from pydantic import BaseModel
from servers import openai_mock

from nanocapo import losses, preflight
from nanocapo import model as loading
from nanocapo.actions import tool_schema
from nanocapo.config import Config, Plug, dump_stages, load_stages
from nanocapo.errors import UserError
from nanocapo.plugins import load_function, load_plug
from nanocapo.records import read_episodes

SHIPPED = sorted([*HOME.glob("configs/*.yaml"), *HOME.glob("examples/*.yaml")])
PAPER_SIZED = [
    "harness_rl_central",
    "harness_rl_capo",
    "harness_rl_joint",
    "harness_rl_units",
    "harness_rl_24gb",
    "s3_833",
    "masksearch",
]


def test_stages_override_the_base_and_the_command_line_overrides_both():
    warm, rl = load_stages("smoke", ["optim.clip=2", "stages.rl.optim.lr=1e-6", "model=x"]).values()
    assert (warm.optim.clip, rl.optim.clip, rl.optim.lr, warm.optim.lr) == (2, 2, 1e-6, 6e-3)
    assert (warm.model, rl.model) == ("x", "stage:warm")


def test_a_stage_may_be_left_out():
    stages = load_stages("masksearch_cpu", ["stages.ramp_sft=null", "stages.qa_sft=null", "model=x"])
    assert {name: config.model for name, config in stages.items()} == {
        "ramp_rl": "x",
        "qa_rl": "stage:ramp_rl",
    }
    with pytest.raises(UserError, match="every stage is left out"):
        load_stages("smoke", ["stages.warm=null", "stages.rl=null"])


def test_a_config_may_extend_another(tmp_path):
    (tmp_path / "a.yaml").write_text("extends: smoke\nstages: {rl: {loss: {clip_high: 0.28}}}")
    (tmp_path / "b.yaml").write_text("extends: a.yaml\nseed: 3")
    rl = load_stages(tmp_path / "b.yaml")["rl"]
    assert (rl.seed, rl.steps, rl.loss.model_extra) == (3, 4, {"kl": 0.01, "clip_high": 0.28})
    (tmp_path / "a.yaml").write_text("extends: b.yaml")
    with pytest.raises(UserError, match="extends itself"):
        load_stages(tmp_path / "b.yaml")


def test_a_child_may_leave_a_stage_out(tmp_path):
    stages = load_stages("masksearch_rl")
    assert {name: config.model for name, config in stages.items()} == {
        "ramp_rl": "Qwen/Qwen2.5-7B-Instruct",
        "qa_rl": "stage:ramp_rl",
    }
    (tmp_path / "a.yaml").write_text("extends: masksearch_rl\nstages: {ramp_rl: null, qa_rl: null}")
    with pytest.raises(UserError, match="every stage is left out"):
        load_stages(tmp_path / "a.yaml")


@pytest.mark.parametrize("inherited", ["{}", "{harness: {turns: 3}}"])
def test_a_stage_of_a_child_that_gives_only_arguments_keeps_the_files_function(tmp_path, inherited):
    (tmp_path / "a.yaml").write_text(f"model: tiny\nharness: search\nstages: {{rl: {inherited}}}")
    (tmp_path / "b.yaml").write_text("extends: a.yaml\nstages: {rl: {harness: {k: 2}}}")
    harness = load_stages(tmp_path / "b.yaml")["rl"].harness
    assert (harness.name, harness.model_extra["k"]) == ("search", 2)


def test_a_stage_of_a_child_keeps_a_function_that_lies_in_a_section(tmp_path):
    (tmp_path / "a.yaml").write_text(
        "model: tiny\ndemonstrations: {teacher: s3.py:scripted}\nstages: {warm: {kind: sft}}"
    )
    (tmp_path / "b.yaml").write_text("extends: a.yaml\nstages: {warm: {demonstrations: {teacher: {k: 2}}}}")
    teacher = load_stages(tmp_path / "b.yaml")["warm"].demonstrations.teacher
    assert (teacher.name, teacher.model_extra) == ("s3.py:scripted", {"k": 2})


@pytest.mark.parametrize(("name", "arguments"), [("search", {"turns": 3}), ("central", {})])
def test_an_inherited_stages_arguments_are_those_of_its_files_function(tmp_path, name, arguments):
    (tmp_path / "a.yaml").write_text("model: tiny\nharness: search\nstages: {rl: {harness: {turns: 3}}}")
    (tmp_path / "b.yaml").write_text(f"extends: a.yaml\nstages: {{rl: {{harness: {name}}}}}")
    harness = load_stages(tmp_path / "b.yaml")["rl"].harness
    assert (harness.name, harness.model_extra) == (name, arguments)


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("optim.lrr=1", "did you mean optim.lr"),
        ("optim.learning_rate=1", "did you mean optim.lr"),
        ("lr=1", "did you mean optim.lr"),
        ("optim.nesterov=1", "no such setting; see docs"),
        ("reward=rewards.py:normalize", "define it with `async def`"),
        ("harness={name: 'outside.py:agent', function: 'missing.py:f'}", "no such Python file"),
        ("steps=2.5", "steps: Input should be a valid integer"),
        ("sampling.top_p=0.9", "would make the trained log-probs wrong"),
        ("sampling.temperature=0", "RL needs sampling.temperature above 0"),
        ("optim.weight_decay=0.1", "weight decay would move units"),
        ("optim.betas=[0.9, 1]", "less than 1"),
        ("overlong={limit: 8, buffer: 9}", "last part of overlong.limit"),
        ("group_size=1", "compare the episodes of a group"),
        ("harness.turn=2", "its settings are: turns"),
        ("harness.actions=[fly]", "harness.actions"),
        ("reward=missing.py:f", "no such Python file"),
        ("roles.judge={served_by: endpoint}", "needs both url and model"),
        ("data.train=missing.jsonl", "does not exist"),
        ("stages.late.steps=1", "NAME among"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(override, words, tmp_path):
    with pytest.raises(UserError, match=re.escape(words)):
        train("smoke", f"out={tmp_path / 'run'}", override)
    assert not (tmp_path / "run").exists()


def test_a_mistake_ends_in_one_line():
    errors = run_script("train.py", "--config=smoke", "optim.lrr=1", fails=True).stderr
    assert errors == "error: smoke: stage warm: optim.lrr: no such setting; did you mean optim.lr?\n"


@pytest.mark.parametrize("file", SHIPPED, ids=lambda file: file.stem)
def test_every_shipped_config_dry_runs_offline_and_prints_itself(file, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)
    train(file, "--dry-run")
    assert os.listdir() == []
    (tmp_path / "printed.yaml").write_text(capsys.readouterr().out)
    assert dump_stages(load_stages("printed.yaml")) == dump_stages(load_stages(file))


def test_the_memory_estimate_counts_16_bytes_a_trained_weight():
    path = loading.locate("tiny", make_config())
    count = loading.load_model(path, "hf", torch.float32).num_parameters()
    estimate = preflight.estimate_memory(make_config(), path, ranks=4)
    assert estimate["trainer"] * 1e9 == pytest.approx(count * 16 / 4)
    assert (
        preflight.estimate_memory(make_config(lora={"rank": 1}), path, 4)["trainer"] < estimate["trainer"] / 3
    )


@pytest.mark.parametrize("name", PAPER_SIZED)
def test_a_paper_sized_config_runs_a_step_with_a_tiny_model(name, warm_model, tmp_path):
    def serve(request):
        return '{"verdict": "correct"}' if "candidate" in request["messages"][-1]["content"] else "Answer: Oz"

    small = [f"model={warm_model}", f"out={tmp_path}", "steps=1", "batch_size=4", "budget.reply=12"]
    small += ["retriever={kind: bm25, url: null}", "data={corpus: 'toy:corpus?size=10', sample: 2}"]
    small += ["device=cpu", f"reward={LOT}", "eval.start=false"]
    small += ["memory.pool_tokens=16384", "capo={probe_reward: -1, probe_rollouts: 1}"]
    toy = "data={train: 'toy:train?size=10', test: 'toy:test?size=10'}"
    with openai_mock(serve) as mock:
        if name == "masksearch":
            small += [
                f"stages.qa_rl.{toy}",
                "demonstrations={rounds: 1, min_reward: null}",
                "stages.ramp_sft.budget.reply=200",
            ]
            small += [f"roles.{role}.url={mock.url}" for role in ("teacher", "judge")]
        elif name == "s3_833":
            small += [toy, "tasks={limit: 8, keep_hits: true}"]
            small += [f"roles.{role}.url={mock.url}" for role in ("generator", "judge")]
        else:  # the tiny model knows the prompt with these two actions only
            small += [toy, "harness={actions: [delegate, finish], turns: 2, researcher_turns: 1}"]
        train(name, *small)
    assert [row["stage"] for row in metrics(tmp_path)] == list(load_stages(name))
    assert "grad_norm" in metrics(tmp_path)[0]
    assert all((tmp_path / stage / "eval/summary.json").exists() for stage in load_stages(name))


def test_the_calculator_example(tmp_path):
    small = ["model=tiny", "data.sample=2", "stages.warm.steps=2", "stages.rl.steps=1", "capo.mode=off"]
    train("examples/calculator.yaml", f"out={tmp_path}", *small, "budget.reply=80", f"stages.rl.reward={LOT}")
    episode = read_episodes(tmp_path / "warm/episodes")[0]
    assert [call.actions for call in episode.calls] == [["multiply"], ["answer"]]
    assert episode.calls[1].messages[-1]["content"] == f"<information>{episode.answers[0]}</information>"
    assert len(metrics(tmp_path)) == 3


def test_the_harness_and_reward_example(tmp_path):
    train("examples/two_queries.yaml", f"out={tmp_path}", "model=tiny", "data.sample=2", "steps=1")
    for episode in read_episodes(tmp_path / "rl/episodes"):
        assert episode.reward == pytest.approx(-0.02 * len(episode.answer.split()))
    assert metrics(tmp_path)[0]["grad_norm"] > 0


def test_the_gspo_example():
    logprob = torch.tensor([4.0, 1.0, 3.0]).log().requires_grad_()  # ratios: sqrt(4 x 1) = 2, and 3
    zeros, call = torch.zeros(3), torch.tensor([7, 7, 2])
    tokens = losses.Tokens(logprob, zeros, zeros, zeros, torch.ones(3), zeros, call, call)
    terms, _ = load_function("examples/gspo.py:gspo")(tokens, clip_high=1.5)
    terms.sum().backward()
    assert terms.tolist() == pytest.approx([-2, -2, -2.5]) and logprob.grad.tolist() == pytest.approx(
        [-2, -2, 0]
    )


def test_the_config_reference_names_every_setting():
    def keys(model):
        for name, field in model.model_fields.items():
            yield name
            for kind in [field.annotation, *getattr(field.annotation, "__args__", [])]:
                if isinstance(kind, type) and issubclass(kind, BaseModel):
                    yield from keys(kind)

    pages = "".join((HOME / "docs" / f"{page}.md").read_text() for page in ("config", "data", "retrieval"))
    assert [key for key in keys(Config) if not re.search(rf"[`.]{key}\b", pages)] == []


@pytest.mark.parametrize(
    ("config", "overrides", "server"),
    [
        ("smoke", ["roles.researcher.max_tokens=9"], "frozen"),
        ("harness_rl_central", ["roles.researcher.max_tokens=9"], "frozen"),
        ("harness_rl_joint", ["roles.researcher.max_tokens=9"], "policy"),
        ("harness_rl_joint", ["roles.researcher.model=tiny"], "frozen"),
        ("harness_rl_central", ["roles.researcher={url: 'http://127.0.0.1:1', model: m}"], "endpoint"),
    ],
)
def test_an_option_on_a_role_does_not_change_who_serves_it(config, overrides, server):
    assert load_stages(config, overrides)["rl"].roles["researcher"].served_by == server


@pytest.mark.parametrize("name", ["baselines", "masksearch_cpu", "single_hop_cpu"])
def test_a_cpu_config_goes_through_its_stages_with_a_tiny_model(name, tmp_path):
    small = [f"stages.{stage}.model=tiny" for stage in load_stages(name)]
    small += ["steps=1", "batch_size=2", "data.sample=2", "demonstrations.tasks=4", "capo.mode=random"]
    small += [f"stages.{stage}.reward={LOT}" for stage in load_stages(name) if stage.endswith("rl")]
    if name == "single_hop_cpu":  # a tiny reader never finds the answer
        small += ["stages.warm.demonstrations.teacher.guess=true", "retriever.reranker=null"]
    train(name, f"out={tmp_path}", *small)
    assert [row["stage"] for row in metrics(tmp_path)] == list(load_stages(name))
    assert metrics(tmp_path)[0]["grad_norm"] > 0


def test_the_three_routes_example_labels_reasoning():
    config = load_stages("examples/three_routes.yaml", ["model=tiny", "data.corpus=toy:corpus?size=10"])["rl"]
    [call] = play_script(config, ["<think>Hmm</think><answer>Ozma</answer>"]).calls
    reasoning = "".join(piece for piece, route in zip(call.pieces, call.routes) if route == 2)
    assert reasoning.startswith("Hmm") and "Ozma" not in reasoning and set(call.routes) == {0, 1, 2}


BOMB = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 10)
)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("seed: 1\nseed: 2", "duplicate key seed"),
        ("template: &a {b: *a}", "recursive aliases"),
        ("template: " + "[" * 5000 + "]" * 5000, "nesting depth"),
        (BOMB, "expansion exceeds"),
    ],
    ids=["repeat", "cycle", "depth", "aliases"],
)
def test_yaml_past_a_limit_is_refused(text, words, tmp_path):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(UserError, match=words):
        load_stages(tmp_path / "c.yaml")


@pytest.mark.parametrize("text", ["2031-02-30", "cost ${", "echo ${a b}", "???"])
def test_text_stays_text(text, tmp_path):
    (tmp_path / "c.yaml").write_text(f"model: tiny\ntemplate:\n  x: {text}")
    [config] = load_stages(tmp_path / "c.yaml", [f"template.y={text}"]).values()
    assert config.template == {"x": text, "y": text}


QWEN_2_5 = {  # layers, width, MLP units, query heads, KV heads, vocabulary, tied embeddings
    "3B": (36, 2048, 11008, 16, 2, 151936, True),
    "7B": (28, 3584, 18944, 28, 4, 152064, False),
}


@pytest.mark.parametrize(
    ("name", "size", "cards", "gigabytes"),
    [("harness_rl_24gb", "3B", 1, 24), ("s3_833", "7B", 7, 80), ("masksearch", "7B", 4, 80)],
)
def test_a_gpu_config_is_estimated_to_fit_the_cards_that_it_names(
    name, size, cards, gigabytes, tmp_path, monkeypatch
):
    keys = [
        "num_hidden_layers",
        "hidden_size",
        "intermediate_size",
        "num_attention_heads",
        "num_key_value_heads",
    ]
    shape = dict(zip([*keys, "vocab_size", "tie_word_embeddings"], QWEN_2_5[size]))
    transformers.Qwen2Config(**shape).save_pretrained(tmp_path)
    monkeypatch.setattr(preflight, "device_type", lambda setting: "cuda")
    for config in load_stages(name, ["precision=bf16"]).values():
        assert sum(preflight.estimate_memory(config, str(tmp_path), cards).values()) < 0.95 * gigabytes


@pytest.mark.parametrize(("flash_attn_2", "heads"), [(False, 6), (True, 2)])
def test_the_estimate_for_a_gpu_counts_each_gathered_key(flash_attn_2, heads, tmp_path, monkeypatch):
    transformers.Qwen2Config(
        num_hidden_layers=3, hidden_size=60, num_attention_heads=6, num_key_value_heads=2
    ).save_pretrained(tmp_path)
    monkeypatch.setattr(preflight, "device_type", lambda setting: "cuda")
    monkeypatch.setattr(preflight, "flash_attn_2", lambda: flash_attn_2)

    def activations(keys):
        config = make_config(precision="bf16", memory={"pack_keys": keys})
        return preflight.estimate_memory(config, str(tmp_path), 1)["activations or KV pool"] * 1e9

    # In each of 3 layers, a key and a value of 10 numbers a head, at 2 bytes a number.
    assert activations(90_000) - activations(80_000) == pytest.approx(10_000 * 3 * 2 * 10 * heads * 2)


def test_named_test_sets_replace_the_inherited_ones():
    overrides = ["data.test={a: a.csv, b: b.csv}", "data.test={mine: mine.csv}"]
    assert load_stages("smoke", overrides)["rl"].data.test == {"mine": "mine.csv"}


TYPED = '''
from __future__ import annotations
import functools
from typing import TYPE_CHECKING
if TYPE_CHECKING:
    from nanocapo.records import Env, Passage

async def harness(question: str, env: Env, word: str, times: int = 1) -> Passage | str:
    return word * times

def tool(number: int, factor: int, passages: list[Passage] | None = None) -> Passage:
    """Multiply."""

harness_of_oz = functools.partial(harness, word="Oz")
double = functools.partial(tool, factor=2)
'''


def test_a_plug_in_may_be_a_partial_and_import_types_only_for_checking(tmp_path):
    file = tmp_path / "typed.py"
    file.write_text(TYPED)
    config = make_config(harness={"name": f"{file}:harness_of_oz", "times": "2"})
    assert play_script(config, []).answer == "OzOz"
    schema = tool_schema(load_plug(Plug(name=f"{file}:double"), "tools", {}, takes=0))["function"]
    assert (schema["name"], schema["description"]) == ("double", "Multiply.")
    assert schema["parameters"]["required"] == ["number"]


def test_importing_us_leaves_transformers_warnings_on():
    code = "import nanocapo.train, transformers; print(transformers.logging.get_verbosity())"
    env = {name: value for name, value in os.environ.items() if name != "TRANSFORMERS_VERBOSITY"}
    assert int(subprocess.check_output([sys.executable, "-c", code], cwd=HOME, env=env)) == logging.WARNING
