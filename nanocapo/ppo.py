"""PPO's critic. With `critic:` in the config, a token's advantage comes from GAE and not from its group.

An episode is its policy calls in order. Its reward falls on the last token, and a call's process reward,
times `process_weight`, on that call's last token. GAE and the value loss are equations 6 and 7 of losses.py.
"""

from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.modeling_outputs import TokenClassifierOutput

from nanocapo import distributed, losses
from nanocapo.config import Config
from nanocapo.errors import UserError
from nanocapo.learner import Learner, Minibatch
from nanocapo.model import load_config, load_model, locate
from nanocapo.records import Episode
from nanocapo.tree import Pack


def load_critic(config: Config, engine: str) -> Any:
    """The starting model's decoder, under a value head that gives V = 0 at first."""
    path = locate(config.model, config)
    if type(load_config(path)) in transformers.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING:
        critic = transformers.AutoModelForTokenClassification.from_pretrained(
            path, num_labels=1, dtype=torch.float32, attn_implementation="tree" if engine == "tree" else None
        )
    else:
        critic = ValueModel(load_model(path, engine, torch.float32))
    for name, parameter in critic.named_parameters():
        if not name.startswith(critic.base_model_prefix):
            nn.init.zeros_(parameter)
    return critic.eval()


class ValueModel(nn.Module):
    """For families that transformers gives no token classifier. A causal LM would scale V as a logit."""

    base_model_prefix = "model"

    def __init__(self, language_model: Any) -> None:
        super().__init__()
        self.config = language_model.config
        decoder = language_model.get_decoder()
        self.model = decoder.model if decoder is language_model else decoder  # Llama 4 gives itself
        self.score = nn.Linear(language_model.get_output_embeddings().in_features, 1)

    def get_decoder(self) -> nn.Module:
        return self.model

    def forward(self, **inputs: Any) -> TokenClassifierOutput:
        return TokenClassifierOutput(logits=self.score(self.model(**inputs).last_hidden_state))


def values(critic: Learner, pack: Pack) -> Tensor:
    """V [T], read where each token is predicted: it must not see the token that it judges."""
    with critic.autocast:
        outputs = critic.model(**pack.inputs(distributed.pick_device(critic.config.device), critic.engine))
    return outputs.logits[0, pack.predictors, 0].float()


def assign_advantages(batches: Sequence[Minibatch], episodes: Sequence[Episode], config: Config) -> None:
    """From each minibatch's column `value`, make its columns `return` and `advantage`."""
    settings = config.critic
    assert settings
    if any(episode.overlapped for episode in episodes):
        raise UserError("PPO needs an episode's policy calls one after another; use GRPO for parallel calls")

    for batch in batches:
        columns = batch.columns
        rewards = torch.zeros_like(columns["value"])  # [T]
        if settings.kl:
            rewards -= settings.kl * (columns["old"] - columns["ref"])
        for call, places in zip(batch.calls, batch.places):
            rewards[places[-1]] += config.process_weight * (call.process_reward or 0.0)
        for index in columns["episode"].unique().tolist():
            [places] = torch.where(columns["episode"] == index)
            rewards[places[-1]] += episodes[index].reward or 0.0
            advantages = losses.gae(rewards[places], columns["value"][places], settings.gamma, settings.lam)
            columns["advantage"][places] = advantages
        columns["return"] = columns["advantage"] + columns["value"]

    everything = torch.cat([batch.columns["advantage"] for batch in batches])
    for batch in batches:
        if settings.whiten and len(everything) > 1:
            centred = batch.columns["advantage"] - everything.mean()
            batch.columns["advantage"] = centred / (everything.std() + 1e-8)
        for call, places in zip(batch.calls, batch.places):
            call.advantage = batch.columns["advantage"][places].mean().item()  # for the record


def policy_waits(episodes: Sequence[Episode], step: int, config: Config) -> str | None:
    """The metric that says why only the critic learns in this step, if that is so.

    Where no episode did better than another, the advantages are the critic's error alone, and whitening or
    Adam would make a full step of that.
    """
    if config.critic and step <= config.critic.warmup:
        return "critic_warmup"
    returns = set()
    for episode in episodes:
        process = sum(call.process_reward or 0.0 for call in episode.trained_calls)
        returns.add((episode.reward or 0.0) + config.process_weight * process)
    is_tied = len(returns) == 1 and (len(episodes) > 1 or returns == {0})
    return "skipped" if is_tied else None


def train_critic(critic: Learner, batch: Minibatch, lr_share: float) -> dict[str, float]:
    """One optimiser step, and its metrics."""
    settings = critic.config.critic
    assert settings
    returns = batch.columns["return"]
    total = 0.0
    for pack in batch.my_packs:
        terms = new_values = values(critic, pack)  # for padding: empty, but joined to the graph
        if pack.members:
            old_values = batch.column("value", pack, new_values.device)
            targets = batch.column("return", pack, new_values.device)
            terms = losses.value_loss(new_values, old_values, targets, settings.value_clip) / len(returns)
        total += terms.sum().item()
        (terms.sum() * distributed.world_size()).backward()  # FSDP averages over ranks
    metrics = {
        "nonfinite_steps": critic.clip_and_step(lr_share * settings.lr)["nonfinite_steps"],
        "value_loss": sum(distributed.all_gather(total)),
    }
    # 1 - Var(G - V) / Var(G), before the step. At 0 or below, the critic adds only noise to advantages.
    if (variance := returns.var(correction=0)) >= 1e-12:
        errors = returns - batch.columns["value"]
        metrics["explained_variance"] = 1 - (errors.var(correction=0) / variance).item()
    return metrics
