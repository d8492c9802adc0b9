"""The real scripts, end to end on the tiny model."""

import json
import re
import shutil
from pathlib import Path

import pytest
from common import HOME, call_main, make_config, metrics, run_script, same_weights, train
from servers import openai_mock

from nanocapo import ask, capo
from nanocapo import eval as eval_script
from nanocapo.errors import UserError
from nanocapo.model import locate
from nanocapo.records import read_episodes
from nanocapo.storage import read_json, read_rows


def branch(smoke_run, out, *overrides):
    train("smoke", f"out={out}", "--from-stage=rl", f"--from-run={smoke_run}", *overrides)


def test_a_run_folder(smoke_run):
    assert {path.name for path in smoke_run.glob("[!.]*")} == {
        "config.yaml",
        "launches.json",
        "metrics.jsonl",
        "report.html",
        "warm",
        "rl",
    }
    assert {"episodes", "checkpoints", "eval", "routing.json", "model"} <= {
        p.name for p in (smoke_run / "rl").iterdir()
    }
    assert read_json(smoke_run / "rl/eval/summary.json")["n"] == 8
    warm, rl = metrics(smoke_run, "warm"), metrics(smoke_run, "rl")
    assert warm[-1]["loss"] < warm[0]["loss"] / 2
    assert all(row["sampler_gap"] < 0.05 and abs(row["route_cosine"]) < 1 and "kl" in row for row in rl)
    assert not same_weights(smoke_run / "warm/model", smoke_run / "rl/model")


def test_the_smoke_config_runs_on_the_hf_engine_too(smoke_run, tmp_path):
    done = run_script("train.py", "--config", HOME / "configs/smoke.yaml", f"out={tmp_path}", "engine=hf")
    assert "engine hf" in done.stdout and len(metrics(tmp_path)) == len(metrics(smoke_run))
    assert metrics(tmp_path)[1]["loss"] == pytest.approx(metrics(smoke_run)[1]["loss"], rel=1e-4)


def test_measuring_the_routes_less_often_takes_the_same_steps(smoke_run, tmp_path):
    branch(smoke_run, tmp_path, "stages.rl.capo.measure_every=2")
    found, expected = metrics(tmp_path, "rl"), metrics(smoke_run, "rl")
    assert ["route_cosine" in row for row in found] == [False, True, False, True]
    assert found[-1]["route_cosine"] == pytest.approx(expected[-1]["route_cosine"], abs=1e-3)
    assert found[-1]["grad_norm"] == pytest.approx(expected[-1]["grad_norm"], rel=1e-3)


def test_both_engines_take_the_same_rl_steps(smoke_run, tmp_path):
    branch(smoke_run, tmp_path, "engine=hf")
    for name in ("entropy", "grad_norm_action", "grad_norm_args"):
        found, expected = ([row[name] for row in metrics(run, "rl")] for run in (tmp_path, smoke_run))
        assert found == pytest.approx(expected, rel=1e-2)


@pytest.mark.parametrize(
    "overrides",
    [
        ["capo.mode=layers", "roles={researcher: policy}", "harness.researcher=read"],
        ["lora.rank=4", "harness.researcher=read", "precision=bf16"],
        ["optim={minibatches: 2, epochs: 2}", "stages.rl.loss=examples/gspo.py:gspo", "capo.mode=random"],
    ],
)
def test_variants_train(smoke_run, tmp_path, overrides):
    branch(smoke_run, tmp_path, "stages.rl.steps=2", *overrides)
    assert all(row["grad_norm"] > 0 and row["sampler_gap"] < 0.05 for row in metrics(tmp_path, "rl"))
    assert not same_weights(tmp_path / "warm/model", tmp_path / "rl/model")


def test_periodic_evaluation_uses_the_validation_set(smoke_run, tmp_path):
    branch(smoke_run, tmp_path, "data.valid=toy:valid?size=10", "eval.every=2")
    assert ["valid/em" in row for row in metrics(tmp_path, "rl")] == [True, False, True, False, True]
    assert same_weights(tmp_path / "rl/model", smoke_run / "rl/model")


def test_a_routing_file_is_used_on_its_own_model_only(smoke_run, tmp_path):
    file = tmp_path / "routing.json"
    call_main(
        capo, "--config=smoke", f"out={smoke_run}", "--episodes", smoke_run / "warm/episodes", "--out", file
    )
    branch(smoke_run, tmp_path / "a", f"capo.file={file}", "stages.rl.steps=1")
    assert (
        read_json(tmp_path / "a/rl/routing.json")
        == read_json(file)
        != read_json(smoke_run / "rl/routing.json")
    )
    with pytest.raises(UserError, match="probed on other weights"):
        branch(smoke_run, tmp_path / "b", f"capo.file={file}", "stages.rl.model=tiny")


def test_the_probe_samples_again_until_it_has_enough_episodes(smoke_run, tmp_path, monkeypatch):
    probed, probe = [], capo.probe
    monkeypatch.setattr(capo, "probe", lambda *args: probed.append(len(args[2])) or probe(*args))
    settings = "capo={probe_reward: -1, probe_rollouts: 1, probe_min_episodes: 5}"
    branch(smoke_run, tmp_path, "steps=1", "batch_size=1", "group_size=2", settings)
    assert probed == [6]  # three draws of two


def test_with_too_few_successes_the_probe_stops_and_says_so(smoke_run, tmp_path):
    with pytest.raises(UserError, match="needs 4 episodes with reward above 5"):
        branch(smoke_run, tmp_path, "capo.probe_reward=5")


def test_evaluation_of_an_endpoint_goes_on_where_it_failed(tmp_path):
    def run(*script):
        mock.script[:], mock.requests[:] = script, []
        role = f"roles.agent={{url: '{mock.url}', model: m, retries: 0, concurrency: 1}}"
        call_main(
            eval_script,
            "--config=smoke",
            "--stage=warm",
            f"out={tmp_path}",
            "harness=rag",
            role,
            "--out",
            tmp_path,
        )
        return read_json(tmp_path / "summary.json")["unscored"]["void"], len(mock.requests)

    with openai_mock("") as mock:
        assert run(500, 500, "Ozma") == (2, 8)
        assert run("Ozma") == (0, 2)
    assert [row["prediction"] for row in read_rows(tmp_path / "predictions.jsonl")] == ["Ozma"] * 8


def test_other_predictions_do_not_replace_a_runs_scores(smoke_run, tmp_path):
    scores = shutil.copytree(smoke_run / "rl/eval", tmp_path / "eval")
    shutil.copy(scores / "predictions.jsonl", tmp_path)
    arguments = ["--questions", "toy:test", "--predictions", tmp_path / "predictions.jsonl", "--out", scores]
    with pytest.raises(UserError, match="holds the scores of other predictions"):
        call_main(eval_script, *arguments)


@pytest.mark.parametrize("place", [".", "rl"])
def test_other_predictions_do_not_hide_a_runs_scores(smoke_run, tmp_path, place):
    run = shutil.copytree(smoke_run, tmp_path / "run")
    arguments = ["--questions", "toy:test", "--predictions", run / "rl/eval/predictions.jsonl"]
    with pytest.raises(UserError, match="is a run or a stage"):
        call_main(eval_script, *arguments, "--out", run / place)
    assert not (run / place / "summary.json").exists()


def test_an_evaluation_says_when_saved_settings_overrule_the_config(smoke_run, tmp_path, capsys):
    eval_script.resolve("smoke", [f"out={smoke_run}", "budget.reply=5"], None)
    assert not capsys.readouterr().err
    (tmp_path / "c.yaml").write_text("extends: smoke\nbudget: {reply: 5}")
    config, _ = eval_script.resolve(str(tmp_path / "c.yaml"), [f"out={smoke_run}"], None)
    assert config.budget.reply == 24 and "using the budget that was saved" in capsys.readouterr().err


def test_a_role_that_an_override_freezes_keeps_the_starting_weights(smoke_run):
    config, _ = eval_script.resolve("smoke", [f"out={smoke_run}", "roles.researcher=frozen"], None)
    assert config.roles["researcher"].model == "stage:warm"


def test_question_files_that_carry_paragraphs_supply_the_corpus(tmp_path):
    row = {"_id": "1", "question": "Who governs Oz?", "answer": "Ozma", "supporting_facts": [["Oz", 0]]}
    row["context"] = [["Ev", ["Ev is dry."]], ["Oz", ["Ozma governs Oz."]]]
    (tmp_path / "hotpot.json").write_text(json.dumps([row]))
    data = f"data={{train: {tmp_path}/hotpot.json, corpus: null, test: null}}"
    train("smoke", f"out={tmp_path / 'run'}", data, "stages.rl.steps=1")
    assert read_episodes(tmp_path / "run/warm/episodes")[0].searches[0].passages[0].text == "Ozma governs Oz."


def test_a_moved_run_still_evaluates(smoke_run, tmp_path):
    shutil.copytree(smoke_run, tmp_path / "moved")
    call_main(eval_script, "--config=smoke", f"out={tmp_path / 'moved'}", "--out", tmp_path / "eval")
    assert (tmp_path / "eval/predictions.jsonl").read_text() == (
        smoke_run / "rl/eval/predictions.jsonl"
    ).read_text()


def test_a_stage_done_again_sets_the_old_one_aside_and_resumes(smoke_run, tmp_path):
    run = shutil.copytree(smoke_run, tmp_path / "run")
    changes = [f"out={run}", "seed=1", "device=cpu"]
    train("smoke", *changes, "stages.rl.steps=1", "--from-stage=rl")
    train("smoke", *changes, "stages.rl.steps=2", "--resume")
    assert len(metrics(run, "rl")) == 2 and metrics(run, "warm") == metrics(smoke_run, "warm")
    assert same_weights(run / "replaced.1/rl/model", smoke_run / "rl/model")
    assert same_weights(run / "replaced.1/warm/model", smoke_run / "warm/model")
    assert (run / "replaced.1/report.html").read_bytes() == (smoke_run / "report.html").read_bytes()

    train("smoke", *changes, "stages.rl=null", "steps=1", "--from-stage=warm")
    assert same_weights(run / "replaced.1/warm/model", smoke_run / "warm/model")


@pytest.mark.parametrize("part", ["capo.mode=off", "capo.mode=random", "lora.rank=2"])
def test_a_checkpoint_works_wherever_a_model_does(smoke_run, tmp_path, part, capsys):
    for steps in (1, 2):
        settings = [f"steps={steps}", "checkpoints={every: 1, keep: 2}", "loss.entropy=0.1", "data.test=null"]
        branch(smoke_run, tmp_path / str(steps), *settings, part)
    checkpoint = tmp_path / "2/rl/checkpoints/step-000001"
    located = locate(str(checkpoint), make_config())
    assert same_weights(located, tmp_path / "1/rl/model") and not same_weights(
        located, tmp_path / "2/rl/model"
    )

    capsys.readouterr()
    for model in (checkpoint, tmp_path / "1"):
        call_main(ask, model, "Who founded it?")
    first, second, _ = re.split(r"answer: .*\n", capsys.readouterr().out)
    assert first == second and "central" in first


def test_a_run_keeps_its_plug_ins_and_answers_from_any_folder(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("words.csv").write_text("title,text\nOz,Ozma rules.\n")
    Path("q.csv").write_text("question,answer\nWho rules?,Ozma\n")
    Path("kept_neighbour.py").write_text("MARK = 'first'")
    Path("h.py").write_text(
        "from kept_neighbour import MARK\n"
        "async def h(question, env):\n"
        "    await env.chat([{'role': 'user', 'content': question}], max_tokens=2)\n"
        "    return MARK + (await env.search(question))[0].title\n"
    )
    Path("c.yaml").write_text(
        "{model: tiny, steps: 1, harness: 'h.py:h', data: {train: q.csv, corpus: words.csv}}"
    )
    train("c.yaml", "out=run", "loss.entropy=0.01")
    Path("kept_neighbour.py").write_text("MARK = 'second'")
    Path("elsewhere").mkdir()
    assert "answer: firstOz" in run_script("ask.py", "../run", "Who rules?", cwd="elsewhere").stdout
    call_main(ask, "run", "Who rules?")
    assert "using the h.py that was kept" in capsys.readouterr().err
