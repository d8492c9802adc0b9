"""Each stage's models and files, checked before a run starts, so that none fails after hours of the others.

No weights are loaded. Servers are not asked, since they may be started later.
"""

from dataclasses import dataclass
from pathlib import Path

from nanocapo import capo
from nanocapo import model as loading
from nanocapo.config import Config, Stages, stage_named
from nanocapo.engine.footprint import _weightless
from nanocapo.errors import UserError, require, warn
from nanocapo.runtime import Runtime, _check_reference, loss_needs


@dataclass
class Lookahead:
    stages: Stages
    kept: dict[str, Path]  # the folders of the stages that this command resumes or reuses
    dry: bool = False  # a dry run may be on a machine that lacks the models

    def check(self) -> None:
        for name, config in self.stages.items():
            if name in self.kept:  # it may no longer need its files
                continue
            try:
                _check_settings(config)
                self._check_models(config)
            except UserError as error:
                raise UserError(f"stage {name}: {error}") from None
            for key, model in _models_on_demand(config).items():
                try:
                    self._locate(model, config)
                except UserError as error:
                    warn(f"stage {name} will fail if it uses {key}: {error}")

    def stand_in(self, model: str) -> str:
        """A stage's model differs only in its weights from the one that the stage starts from."""
        for name, config in reversed(self.stages.items()):  # each may in turn start from an earlier one
            if stage_named(model) != name:
                continue
            if name in self.kept and (self.kept[name] / "model").is_dir():
                return str(self.kept[name] / "model")
            model = config.model
        return model

    def _check_models(self, config: Config) -> None:
        policy = self._locate(config.model, config, may_lack=self.dry)
        if not policy:
            return
        chat = loading.load_chat(policy, config)
        _check_engine(policy, config)
        if config.capo._by_units:
            capo._down_projections(_weightless(policy))
        if config.reference and loss_needs(config).reference:
            reference = self._locate(config.reference, config, may_lack=self.dry)
            if reference:
                _check_engine(reference, config)
                _check_reference(config, loading.load_chat(reference, config), chat)

    def _locate(self, model: str, config: Config, may_lack: bool = False) -> str | None:
        """Where its architecture and tokenizer can be read, or None if they cannot be yet."""
        path = self.stand_in(model)
        is_kept = any(path == str(folder / "model") for folder in self.kept.values())
        if _is_in_run(path, config) and not is_kept:
            return None
        if Path(path, "adapter_config.json").is_file():  # it would have to be merged first
            return None
        try:
            path = loading.locate(path, config)
            loading.load_config(path)
        except UserError:
            if may_lack:
                return None
            raise
        return path


def _check_settings(config: Config) -> None:
    if config.capo.mode != "off":
        _check_exists(config.capo.file, "capo.file", config)
    if config.kind == "sft":
        _check_exists(config.demonstrations.file, "demonstrations.file", config)
    if config.kind == "rl" and config.reward.name == "judge":
        Runtime(config).role("judge")
    if config.wandb:
        require("wandb", "wandb")


def _check_exists(file: str | None, key: str, config: Config) -> None:
    if file and not Path(file).exists() and not _is_in_run(file, config):
        raise UserError(f"{file} does not exist; check {key}")


def _check_engine(path: str, config: Config) -> None:
    if config.engine == "tree":  # the other settings suit any model
        loading.choose_engine(path, config.engine)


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


def _is_in_run(path: str, config: Config) -> bool:
    """The run may write or replace it before it is needed."""
    return Path(path).resolve().is_relative_to(Path(config.out).resolve())
