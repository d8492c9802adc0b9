"""A stage's models and files, tried before the run starts, so that it does not fail after hours of others.

No weights are loaded. Servers are not asked, since they may be started later.
"""

from pathlib import Path

import capo
from runtime import Runtime, _check_reference, loss_needs
from support.config import Config, stage_named
from support.errors import UserError, require, warn
from support.model import loading
from support.model.footprint import _weightless
from support.run import folders
from support.stages import Stages


def check_unbegun(stages: Stages, run: Path) -> None:
    """A stage that has begun may no longer need its files."""
    for name, config in stages.items():
        if not (folders.has_trained(run, name) or folders.is_finished(run / name, config.steps)):
            check_stage(stages, name)


def check_stage(stages: Stages, name: str) -> None:
    config = stages[name]
    try:
        _check_files(config)
        _check_models(config, stages)
        if config.wandb:
            require("wandb", "wandb")
        if config.reward.name == "judge":
            Runtime(config).role("judge")
    except UserError as error:
        raise UserError(f"stage {name}: {error}") from None

    for key, model in _models_on_demand(config).items():
        try:
            _locate(model, config, stages)
        except UserError as error:
            warn(f"stage {name} will fail if it uses {key}: {error}")


def _check_files(config: Config) -> None:
    files = {}
    if config.capo.mode != "off":
        files["capo.file"] = config.capo.file
    if config.kind == "sft":
        files["demonstrations.file"] = config.demonstrations.file
    for key, file in files.items():
        if file and not Path(file).exists() and not _is_yet_to_be_written(file, config):
            raise UserError(f"{file} does not exist; check {key}")


def _check_models(config: Config, stages: Stages) -> None:
    policy = _locate(config.model, config, stages)
    if not policy:
        return
    if config.engine == "tree":
        loading.choose_engine(policy, config.engine)
    if config.capo._by_units:
        capo._down_projections(_weightless(policy))
    if config.reference and loss_needs(config).reference:
        reference = _locate(config.reference, config, stages)
        if reference:
            _check_reference(config, loading.load_chat(reference, config), loading.load_chat(policy, config))


def _models_on_demand(config: Config) -> dict[str, str]:
    """By their settings' names. Whether a harness will ask for them cannot be known."""
    models = {}
    for name, role in config.roles.items():
        if role.served_by == "frozen" and role.model:
            models[f"roles.{name}.model"] = role.model
    if config.retriever.kind == "dense":
        models["retriever.encoder"] = str(Path(config.retriever.encoder).expanduser())
    if config.retriever.reranker:
        models["retriever.reranker"] = str(Path(config.retriever.reranker).expanduser())
    return models


def stand_in(model: str, stages: Stages) -> str:
    """For a stage's model that is not saved yet, the one that it starts from. They differ only in weights."""
    for name, config in reversed(stages.items()):
        if stage_named(model) == name and not Path(config.out, name, "model").is_dir():
            model = config.model
    return model


def _locate(model: str, config: Config, stages: Stages) -> str | None:
    """Where its architecture and tokenizer can be read, or None if nowhere yet."""
    model = stand_in(model, stages)
    if _is_yet_to_be_written(model, config):
        return None
    path = loading.locate(model, config)
    loading.load_config(path)
    return path


def _is_yet_to_be_written(path: str, config: Config) -> bool:
    """An earlier stage may write anything in the run's folder."""
    in_run = Path(path).resolve().is_relative_to(Path(config.out).resolve())
    return in_run and not Path(path).exists()
