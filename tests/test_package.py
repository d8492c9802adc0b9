"""nanocapo installed outside the checkout, from a wheel and from a git URL."""

import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from common import HOME, metrics

OWN_MODULES = """
import rewards
import train as own_train

assert (rewards.MINE, own_train.MINE) == (True, True)
assert summary["n"] == 8 and metrics["grad_norm_action"] > 0
"""
SCRIPTS = ["ask", "capo", "eval", "harness", "ramp", "retriever", "rollout", "s3", "serve", "sweep", "train"]


def test_the_package_links_to_each_script():
    assert sorted(path.stem for path in HOME.glob("*.py")) == SCRIPTS
    for name in [*(f"{script}.py" for script in SCRIPTS), "configs", "examples"]:
        assert (HOME / "nanocapo" / name).readlink() == Path("..", name)


def run(*words, cwd):
    done = subprocess.run(list(map(str, words)), cwd=cwd, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_installed_command_trains(source, tmp_path):
    copy, venv = tmp_path / "copy", tmp_path / "venv"
    shutil.copytree(
        HOME, copy, symlinks=True, ignore=shutil.ignore_patterns(".*", "runs", "dist", "__pycache__")
    )
    if source == "wheel":
        run(sys.executable, "-m", "build", "--no-isolation", cwd=copy)  # by way of the sdist
        [package] = copy.glob("dist/*.whl")
    else:
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for step in (["init"], ["add", "."], [*identity, "commit", "-m", "copy"]):
            run("git", *step, cwd=copy)
        package = f"git+file://{copy}"

    # The new venv borrows this one's dependencies, which are gigabytes.
    run(sys.executable, "-m", "venv", "--without-pip", venv, cwd=tmp_path)
    [site] = venv.glob("lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    run(
        venv / "bin/python",
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        package,
        cwd=tmp_path,
    )
    shutil.rmtree(copy)
    assert {path.name.split("-")[0] for path in site.iterdir()} == {"nanocapo", "borrowed.pth"}

    torchrun = [venv / "bin/python", "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    launcher = (
        [venv / "bin/nanocapo"] if source == "wheel" else [*torchrun, "--nproc-per-node=2", "-m", "nanocapo"]
    )
    run(*launcher, "train", "--config", "smoke", cwd=tmp_path)
    assert len(metrics(tmp_path / "runs/smoke", "rl")) == 4

    examples = re.findall(r"```python\n(.*?)```", (HOME / "docs/api.md").read_text(), re.DOTALL)
    for name in ("rewards.py", "train.py"):
        (tmp_path / name).write_text("MINE = True")
    (tmp_path / "examples.py").write_text("\n".join([*examples, OWN_MODULES]))
    run(venv / "bin/python", "examples.py", cwd=tmp_path)


@pytest.mark.parametrize("script", ["train", "sweep", "eval", "ask", "serve", "capo", "ramp", "retriever"])
def test_help_does_not_wait_for_torch(script):
    for words in [f"{script}.py"], ["-m", "nanocapo", script]:
        command = [sys.executable, "-X", "importtime", *words, "--help"]
        done = subprocess.run(command, cwd=HOME, capture_output=True, text=True, check=True)
        assert "usage:" in done.stdout and not re.search(r"\| +torch$", done.stderr, re.MULTILINE)
