"""The real scripts, end to end on the tiny model."""

import json
import shutil

import pytest
from common import HOME, call_main, metrics, run_script, same_weights, train
from servers import openai_mock

from nanocapo import capo
from nanocapo import eval as eval_script
from nanocapo.errors import UserError
from nanocapo.records import read_episodes
from nanocapo.run.staleness import _named_files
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
    assert ["valid/em" in row for row in metrics(tmp_path, "rl")] == [False, True, False, True]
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


def test_evaluating_again_follows_edits_to_the_questions_the_corpus_and_the_harness(tmp_path, capsys):
    files = {
        "test.csv": "question,answer\nFrance?,Paris\nItaly?,Rome\n",
        "corpus.csv": "title,text\nParis,In France.\nRome,In Italy.\n",
        "h.py": "async def h(question, env):\n    return (await env.search(question, 1))[0].title\n",
    }
    config = f"model: tiny\nout: {tmp_path}\nharness: {tmp_path}/h.py:h\n"
    (tmp_path / "c.yaml").write_text(
        config + f"data: {{test: {tmp_path}/test.csv, corpus: {tmp_path}/corpus.csv}}"
    )

    def score_after(edits):
        for name, text in edits.items():
            (tmp_path / name).write_text(text)
        call_main(eval_script, "--config", tmp_path / "c.yaml", "--out", tmp_path / "scores")
        assert len(read_episodes(tmp_path / "scores/episodes")) == 2
        return read_json(tmp_path / "scores/summary.json")["em"], "made again" in capsys.readouterr().err

    assert score_after(files) == (1, False)
    assert score_after({}) == (1, False)
    assert score_after({"test.csv": "question,answer\nFrance?,Paris\nIn France?,Paris\n"}) == (1, True)
    assert score_after({"corpus.csv": "title,text\nLyon,In France.\nRome,In Italy.\n"}) == (0, True)
    assert score_after({"h.py": files["h.py"] + "# edited\n"}) == (0, True)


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


@pytest.mark.parametrize(
    "setting", ["agent.py:answer", "agent.py", "python agent.py", ["python", "agent.py"]]
)
def test_a_file_is_found_however_a_setting_names_it(setting, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "agent.py").touch()
    found = _named_files([setting, "A prompt: " * 99, "x" * 999 + ":y", 3, None])
    assert [file.resolve() for file in found] == [tmp_path / "agent.py"]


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
