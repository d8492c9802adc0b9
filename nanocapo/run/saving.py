"""What a stage writes as it trains, and reads back when it resumes. Every rank calls these alike."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from nanocapo import cpu, distributed
from nanocapo import model as loading
from nanocapo.config import Config, save_settings
from nanocapo.errors import UserError, warn
from nanocapo.records import Episode, write_episodes
from nanocapo.run import folders
from nanocapo.run.monitor import Monitor, Row
from nanocapo.run.report import write_report
from nanocapo.storage import read_json, remove, replacing, write_json

_START = "start.json"


def record_start(folder: Path, config: Config, model: Any) -> None:
    """Note which weights a stage starts from. One that has a checkpoint must find the same ones again."""

    def record() -> None:
        if folders.checkpoint_steps(folder) and (folder / _START).exists():
            _check_start(folder, config, model)
        else:
            write_json(folder / _START, {"fingerprint": loading.fingerprint(model)})

    distributed.broadcast_from_main(record)


def _check_start(folder: Path, config: Config, model: Any) -> None:
    if read_json(folder / _START)["fingerprint"] == loading.fingerprint(model):
        return
    changed = f"{config.model} no longer holds the weights that stage {folder.name} started from"
    if _trains_a_part(config):
        raise UserError(f"{changed}; put them back, or pass --from-stage {folder.name} to train it again")
    warn(f"{changed}; a KL reference or a frozen role now has the new ones")


def _trains_a_part(config: Config) -> bool:
    """The other weights are in no checkpoint, and are read from the starting model again."""
    return bool(config.lora) or config.capo._by_units


def restore(folder: Path, state: dict[str, Any]) -> int:
    """Load the last checkpoint, if any, and forget what was logged after it. It gives the steps done."""
    done = folders.load_checkpoint(folder, state)
    distributed.broadcast_from_main(lambda: folders.rewind(folder, done))
    return done


def is_trained(folder: Path, config: Config) -> bool:
    return distributed.broadcast_from_main(lambda: folders.is_finished(folder, config.steps))


def saved_routing(folder: Path) -> Path | None:
    """The routing file that a stage has already trained with."""
    file = folder / "routing.json"
    in_use = distributed.broadcast_from_main(
        lambda: file.exists() and folders.has_trained(folder.parent, folder.name)
    )
    return file if in_use else None


def save_episodes(folder: Path, step: int, episodes: Sequence[Episode]) -> None:
    file = folder / "episodes" / f"step-{step:06d}.jsonl"
    distributed.broadcast_from_main(lambda: write_episodes(file, episodes))


@contextlib.contextmanager
def logging_and_saving(
    folder: Path, monitor: Monitor, state: Callable[[], dict[str, Any]]
) -> Iterator[Callable[[int, Row], None]]:
    """A function to call after each step. It logs, saves when that is due, and stops if a signal asked."""
    config = monitor.config

    def record(step: int, row: Row) -> None:
        monitor.log(step, row)
        if config.memory.release_every and step % config.memory.release_every == 0:
            cpu.release_memory()
        signal = max(distributed.all_gather(max(signals, default=0)))
        # A step lost to an outage is not saved, so that a resume takes it again.
        due = step % config.checkpoints.every == 0 and "outage" not in row
        if due or signal or step == config.steps:
            folders.save_checkpoint(folder, step, state(), config.checkpoints.keep)
            distributed.broadcast_from_main(lambda: write_report(folder.parent))
        if signal:
            monitor.bar.close()
            distributed.broadcast_from_main(
                lambda: print("stopped and saved; go on with --resume", file=sys.stderr)
            )
            sys.exit(128 + signal)

    with folders.stop_requests() as signals, contextlib.closing(monitor):  # an error gets a line of its own
        yield record


def export_model(folder: Path, weights: dict[str, Any], config: Config) -> None:
    """On the main rank only."""
    cpu.release_memory()  # a further copy of the model is about to be loaded
    if _trains_a_part(config):  # another run may have rewritten the starting model meanwhile
        start = loading.locate(config.model, config)
        _check_start(folder, config, loading.load_model(start, "hf", loading.compute_dtype(config)))
    remove(folder / "eval")  # a stage that was given more steps has scores of an older model
    try:
        with replacing(folder / "model") as partial:
            loading.save_model(weights, config, partial)
            save_settings(config, partial)
    except Exception as error:
        # The tokenizer's writer raises a bare Exception.
        if not isinstance(error, OSError | SafetensorError) and "os error" not in str(error):
            raise
        raise UserError(f"could not save {folder / 'model'} ({error}); free some disk, then resume") from None
