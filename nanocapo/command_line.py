"""The command lines of train.py and capo.py."""

import argparse
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from nanocapo import cpu, distributed, preflight
from nanocapo import model as loading
from nanocapo.config import Stages, load_stages
from nanocapo.errors import UserError
from nanocapo.lookahead import Lookahead
from nanocapo.records import read_episodes
from nanocapo.run import folders
from nanocapo.run.launches import recorded_launch
from nanocapo.run.scores import format_runs


def train_command(arguments: Sequence[str] | None, run_stages: Callable[[Stages, Path], None]) -> None:
    args = _train_arguments(arguments)
    stages = load_stages(args.config, args.overrides)
    first = next(iter(stages.values()))
    cpu.tune_memory(first.memory.huge_pages)  # now, since a plug-in may make a tensor as it is imported
    preflight.check(stages)
    run = Path(first.out)

    def look_ahead() -> None:
        Lookahead(stages, _kept_stages(args, stages, run), args.dry_run).check()

    if args.dry_run:
        look_ahead()
        preflight.dry_run(stages)
        return

    def open_folder() -> Stages:
        if args.from_stage:
            return folders.branch(run, stages, args.from_stage, args.from_run or run)
        if args.resume:
            return folders.resume(run, stages)
        return folders.start(run, stages)

    with distributed.joined(first.device), folders.locked(run):
        distributed.broadcast_from_main(look_ahead)
        opened = distributed.broadcast_from_main(open_folder)
        with recorded_launch(run):
            run_stages(opened, run)
        if distributed.is_main():
            if any(run.glob("*/eval/summary.json")):
                print(format_runs([run]))
            print(f"report: {run / 'report.html'}")


def _kept_stages(args: argparse.Namespace, stages: Stages, run: Path) -> dict[str, Path]:
    """The folders of those that this command does not start afresh."""
    if args.from_stage:
        source = args.from_run or run
        reused = itertools.takewhile(lambda name: name != args.from_stage, stages)
        return {name: source / name for name in reused}
    if not args.resume:
        return {}
    kept = {}
    for name in stages:
        if folders.has_trained(run, name) or (run / name / "model").is_dir():
            kept[name] = run / name
    return kept


def _train_arguments(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Train the stages of a config.")
    parser.add_argument("--config", required=True, help="a YAML file, or the name of a shipped one")
    parser.add_argument(
        "overrides", nargs="*", metavar="key.sub=value", help="stages.NAME.key sets one stage"
    )
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--resume", action="store_true", help="go on from the last checkpoint")
    mode.add_argument(
        "--from-stage", metavar="NAME", help="train from this stage on, reusing those before it"
    )
    parser.add_argument("--from-run", type=Path, metavar="DIR", help="where those stages are (default: out)")
    parser.add_argument("--dry-run", action="store_true", help="check the config and estimate memory")
    args = parser.parse_intermixed_args(None if arguments is None else list(map(str, arguments)))
    if args.from_run and not args.from_stage:
        raise UserError("--from-run needs --from-stage NAME")
    return args


def probe_command(probe: Callable[..., Any]) -> None:
    parser = argparse.ArgumentParser(description="Probe recorded episodes and write a CAPO routing file.")
    parser.add_argument("--config", required=True)
    parser.add_argument("--episodes", type=Path, required=True, help="a stage's episodes folder")
    parser.add_argument("--out", type=Path, required=True, help="the file to write, for capo.file")
    parser.add_argument(
        "--stage", help="probe this stage's starting weights (default: the last with CAPO on)"
    )
    parser.add_argument("overrides", nargs="*", metavar="key.sub=value")
    args = parser.parse_intermixed_args()

    config = None
    for name, stage in load_stages(args.config, args.overrides).items():
        if stage.capo.mode != "off" and args.stage in (None, name):
            config = stage
    if config is None:
        raise UserError("no such stage has CAPO on; set capo.mode=units, layers or random")

    episodes = read_episodes(args.episodes)
    path = loading.locate(config.model, config)
    loading.load_chat(path, config).check(episodes, args.episodes)
    engine, _ = loading.choose_engine(path, config.engine)
    model = loading.load_model(path, engine, loading.compute_dtype(config))
    model.requires_grad_(False).to(distributed.pick_device(config.device))
    probe(model, engine, episodes, config).save(args.out)
    print(f"wrote {args.out}")
