"""A run says whether it helped, and why not: the two walk-throughs in docs/, and the best checkpoint."""

import re
import shlex
import shutil
import sys
from types import SimpleNamespace

import pytest
from common import HOME, call_main, make_config, metrics, same_weights, train

from nanocapo import __main__ as launcher
from nanocapo import train as train_script
from nanocapo.config import load_stages
from nanocapo.errors import UserError
from nanocapo.model import tiny_model
from nanocapo.records import Task
from nanocapo.run import folders, report
from nanocapo.run.diagnosis import diagnose
from nanocapo.run.scores import score_predictions, start_evaluation
from nanocapo.storage import write_json, write_rows

HEALTHY = {"reward": 0.4, "status/ok": 1.0, "groups_with_variance": 0.5, "nonzero_rewards": 0.5}
HEALTHY |= {"no_action": 0.0, "replies_cut": 0.0, "sampler_gap": 0.01, "grad_norm": 1.0}
TIED = {"groups_with_variance": 0.0}


def rows_of(*changes):
    return [HEALTHY | {"step": step} | change for step, change in enumerate(changes, 1)]


@pytest.fixture
def findings(tmp_path):
    def of(rows):
        write_rows(tmp_path / "metrics.jsonl", [row | {"stage": "rl"} for row in rows])
        return diagnose(tmp_path / "rl", make_config())

    return of


def commands(heading):
    """The arguments of each `nanocapo train` under a heading of the walk-throughs."""
    section = (HOME / "docs/walkthroughs.md").read_text().split(f"## {heading}")[1].split("\n## ")[0]
    lines = re.findall(r"^nanocapo train (.*)", section.replace("\\\n", ""), re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines], section


@pytest.mark.parametrize(
    ("late", "words"),
    [
        (TIED | {"nonzero_rewards": 0.0, "reward": 0.3}, "all wrong"),
        (TIED | {"reward": 1.0}, "all right"),
        (TIED, "score alike"),
        ({"replies_cut": 0.6}, "60% of replies were cut"),
        ({"status/ok": 0.1, "no_action": 0.9}, "finish collapsed from 1.00 to 0.10"),
        ({"reward": 0.1}, "reward collapsed from 0.40 to 0.10"),
        ({"sampler_gap": 0.2}, "sampler gap is growing"),
        ({"nonfinite_steps": 1.0}, "5 of 10 updates were skipped for a NaN"),
        ({"status/length": 0.6}, "ran out of room"),
    ],
)
def test_each_fault_has_one_finding(late, words, findings):
    [(finding, _)] = findings(rows_of(*[{}] * 5, *[late] * 5))
    assert words in finding


def test_a_noisy_reward_and_one_tied_step_are_healthy(findings):
    noisy = [{"reward": reward} for reward in (0.7, 0.1, 0.6, 0.0, 0.5, 0.1, 0.0, 0.5, 0.1, 0.2)]
    assert findings(rows_of(*noisy, TIED | {"skipped": 1.0})) == []


def test_a_fall_within_a_small_validation_sets_noise_is_no_collapse(findings):
    curve = 0.1, 0.1, 0.1, 0.2, 0.0
    for questions, count in (10, 0), (200, 1):
        rows = rows_of(*({"valid/f1": f1, "valid_questions": questions} for f1 in curve))
        assert len(findings(rows)) == count


def test_a_change_that_bf16_rounds_away_is_named(tmp_path, findings):
    write_json(tmp_path / "rl/export.json", {"best_step": None, "survives_rounding": 0.12})
    [(finding, _)] = findings(rows_of(*[{}] * 5))
    assert finding.startswith("only 12% of the change")


def test_when_a_run_does_not_learn(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runs, _ = commands("When a run does not learn")
    remedies = ["add a warm start", "lower optim.lr", "raise budget.reply"]
    for arguments, remedy in zip(runs[1:], remedies, strict=True):
        if arguments is runs[1]:
            call_main(train_script, *runs[0])
        capsys.readouterr()
        try:
            call_main(train_script, *arguments)
            said = capsys.readouterr().out
        except UserError as error:
            said = str(error)
            assert "made no update" in said
        out = next(word for word in arguments if word.startswith("out=")).removeprefix("out=")
        top = (tmp_path / out / "report.html").read_text().split("<h2>Stage")[0]
        for text in (said, top):
            assert [other for other in remedies if other in text] == [remedy]


def test_your_documents_start_to_finish(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes").mkdir()
    owners = {"Billing": "Priya Nair", "Search": "Tom Okafor", "Mail": "Ana Silva", "Maps": "Li Wei"}
    rows = ["question,answer"]
    for service, owner in owners.items():
        page = f"---\ntags: x\n---\n# {service}\nThe {service} service was built in 2019, and is run "
        (tmp_path / f"notes/{service}.md").write_text(f"{page}by [{owner}](https://example.com/people).")
        rows.append(f"Who runs {service}?,{owner}")
    (tmp_path / "questions.csv").write_text("\n".join(rows))
    runs, section = commands("Your documents, start to finish")
    (tmp_path / "mine.yaml").write_text(section.split("```yaml")[1].split("```")[0])
    quick = ["model=tiny", "stages.warm.steps=4", "stages.rl.steps=1", "loss.entropy=0.01", "batch_size=2"]
    quick += ["data.split={valid: 0.25, test: 0.25}", "budget.reply=64"]
    assert len(runs) == 2
    for arguments in runs:
        call_main(train_script, *arguments, *quick)
        said = capsys.readouterr().out
        assert "kept 8 of 8 demonstrations" in said
        assert re.search(r"^start +1 .* 100%\nwarm.*\n  change.*\nrl", said, re.MULTILINE)


def test_the_closing_table_pairs_each_stage_with_its_start(smoke_run, tmp_path):
    [(heading, start, *_)], _ = report.outcome(smoke_run)
    assert start[:2] == ["start", "8"] and start[heading.index("failed")] == "100%"
    shutil.copy(smoke_run / "config.yaml", tmp_path)
    stages = load_stages(tmp_path / "config.yaml")
    tasks = [Task(str(number), f"Q{number}", ["a1"]) for number in range(4)]
    for folder, right in {"warm/eval-start": 1, "warm/eval": 4, "rl/eval": 0}.items():
        rows = [{"id": number, "prediction": "a1" if number < right else "b"} for number in range(4)]
        score_predictions(tasks, rows, tmp_path / folder, setup={"frozen_roles": False})
    [table], [finding] = report.outcome(tmp_path)
    # The differences 0, 1, 1, 1 have a standard error of 0.25, and t(3) is 3.182.
    assert [[line[0], line[table[0].index("f1")]] for line in table[1:]] == [
        ["start", "0.250 [0.000, 1.000]"],
        ["warm", "1.000 [1.000, 1.000]"],
        ["  change", "+0.750 [-0.046, +1.546]"],
        ["rl", "0.000 [0.000, 0.000]"],
        ["  change", "-1.000 [-1.000, -1.000]"],
    ]
    assert finding.startswith("stage rl: its test F1 is below its start's")

    score_predictions(tasks, rows, tmp_path / "warm/eval", setup={"frozen_roles": True})
    assert start_evaluation(tmp_path / "rl", stages) == tmp_path / "rl/eval-start"


def test_a_stage_named_start_does_not_hide_its_own_start(tmp_path):
    (tmp_path / "config.yaml").write_text("model: tiny\nstages: {start: {kind: sft}}")
    for folder, prediction in {"start/eval-start": "b", "start/eval": "a1"}.items():
        rows = [{"id": 0, "prediction": prediction}]
        score_predictions([Task("0", "Q", ["a1"])], rows, tmp_path / folder, setup={"frozen_roles": False})
    [table], _ = report.outcome(tmp_path)
    assert [line[0] for line in table[1:]] == ["start of start", "start", "  change"]


def test_a_run_with_no_episodes_yet_has_a_report_and_another_folder_has_none(tmp_path):
    with pytest.raises(UserError, match="is not a run"):
        call_main(report, tmp_path)
    (tmp_path / "config.yaml").write_text("model: tiny")
    call_main(report, tmp_path)
    assert (tmp_path / "report.html").exists()
    with pytest.raises(UserError, match="check the folder and the step"):
        call_main(report, tmp_path, "--step", 3)


@pytest.fixture
def peaked(tmp_path, monkeypatch):
    """Six steps of SFT, whose validation score is made to peak at step 2."""
    scores = iter([0.1, 0.2, 0.6, 0.3, 0.1, "kill", 0.1, 0.0, 0.0])

    def validate(*_):
        if (score := next(scores)) == "kill":
            raise KeyboardInterrupt
        return {"valid/f1": score}

    def run(name, *more):
        settings = ["stages.rl=null", "data.test=null", "optim.decay=constant", "demonstrations.tasks=12"]
        train("smoke", f"out={tmp_path / name}", *settings, "steps=6", *more)
        return tmp_path / name

    monkeypatch.setattr(train_script, "validate", validate)
    return run


def test_the_best_checkpoint_is_exported_after_a_kill(peaked, capsys):
    best = ["data.valid=toy:valid?size=10", "eval.every=1", "checkpoints={every: 3, best: valid/f1}"]
    with pytest.raises(KeyboardInterrupt):
        peaked("run", *best, "tensorboard=true")
    run = peaked("run", *best, "tensorboard=true", "--resume")
    assert "valid/f1 collapsed from 0.60 to 0.00" in capsys.readouterr().out
    assert folders.checkpoint_steps(run / "warm") == [2, 6]
    assert [row["step"] for row in metrics(run)] == list(range(7))
    assert same_weights(run / "warm/model", peaked("short", "steps=2") / "warm/model")

    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(run / "warm/tensorboard")).Reload().Scalars("valid/f1")
    assert [event.step for event in events] == list(range(7))


def test_a_stage_that_only_does_harm_exports_its_start(peaked, monkeypatch):
    scores = iter([0.5, 0.4, 0.3])
    monkeypatch.setattr(train_script, "validate", lambda *_: {"valid/f1": next(scores)})
    run = peaked("run", "data.valid=toy:valid?size=10", "eval.every=3", "checkpoints.best=valid/f1")
    assert same_weights(run / "warm/model", tiny_model())


def test_a_resume_goes_on_with_the_same_wandb_run(peaked, monkeypatch):
    ids = []

    def init(id, resume, **_):
        ids.append((id, resume))
        return SimpleNamespace(log=lambda *_, **__: None, finish=lambda: None)

    monkeypatch.setitem(sys.modules, "wandb", SimpleNamespace(init=init))
    peaked("run", "wandb=project", "steps=2")
    peaked("run", "wandb=project", "--resume")
    peaked("other", "wandb=project", "steps=1")
    assert ids[0] == ids[1] != ids[2] and ids[0][1] == "allow"


def test_no_demonstration_kept_counts_the_reasons(peaked):
    with pytest.raises(UserError, match=r"\(12 had a reward below 2\)"):
        peaked("run", "demonstrations.min_reward=2")


def test_the_report_command_shows_any_step_or_the_test_episodes(smoke_run, tmp_path, capsys):
    run = shutil.copytree(smoke_run, tmp_path / "run")
    for option, count in (["--step", 2], 8), (["--test"], 16):
        call_main(launcher, "report", run, *option)
        assert (run / "report.html").read_text().count('class="episode card"') == count
    with pytest.raises(SystemExit, match="no stage"):
        call_main(launcher, "report", run, "--step", 99)
    with pytest.raises(SystemExit, match="0"):
        call_main(launcher, "--version")
    assert re.search(r"nanocapo \d+\.\d+\.\d+\n$", capsys.readouterr().out)


def test_a_users_loss_at_its_minimum_exports_with_a_warning(tmp_path, capsys):
    settings = [
        "stages.warm=null",
        "capo.mode=off",
        "stages.rl.steps=1",
        "precision=fp32",
        f"out={tmp_path}/run",
    ]
    (tmp_path / "flat.py").write_text("def loss(tokens): return 0 * tokens.logprob, {}")
    call_main(train_script, "--config", "smoke", *settings, f"stages.rl.loss={tmp_path}/flat.py:loss")
    assert "every gradient of stage rl was 0" in capsys.readouterr().err
    assert (tmp_path / "run/rl/model").is_dir()
