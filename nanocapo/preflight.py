"""What can be known before training: a config's mistakes, the memory that it needs, how good retrieval is."""

import os
import random
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import transformers

from nanocapo import capo, harness
from nanocapo.attention import flash_attn_2
from nanocapo.config import Config, Stages, dump_stages, stage_named
from nanocapo.data import Splits, is_function, listed, load_data
from nanocapo.data.tasks import SOURCES
from nanocapo.distributed import device_type
from nanocapo.errors import UserError, require, warn
from nanocapo.model import choose_engine, compute_dtype, decoder_layers, load_config, locate
from nanocapo.plugins import load_plug
from nanocapo.rewards import holds_answer
from nanocapo.runtime import Runtime
from nanocapo.sft import load_teacher


def check(stages: Stages, kept: dict[str, Path] | None = None, dry: bool = False) -> None:
    """A mistake in the last stage should not wait until the first has been trained.

    `kept` has the folders of the stages that are resumed or reused, which may no longer need their models.
    No weights are loaded. Servers are not asked, since they may be started later.
    """
    kept = kept or {}
    for name, config in stages.items():
        try:
            _check_settings(config)
            if name not in kept:
                _check_models(name, stages, kept, dry)
        except UserError as error:
            raise UserError(f"stage {name}: {error}") from None


def _check_settings(config: Config) -> None:
    if not config.data.train:
        raise UserError(
            "there are no questions; set data.train. With only documents, "
            "data.train='ramp.py:from_corpus?max_masks=1' makes fill-in questions from them"
        )
    for path in _data_paths(config):
        is_file = not (path.startswith(("toy:", "hf://")) or is_function(path))
        if is_file and not Path(path).expanduser().exists():
            raise UserError(f"{path} does not exist; check the paths under data")
    if config.lora:
        require("peft", "lora")
    runtime = Runtime(config)  # this loads the harness, reward and tools
    _ = runtime.loss, runtime.advantage, load_teacher(config)
    load_plug(config.tasks, "tasks", SOURCES, takes=2)
    if config.capo.rule:
        load_plug(config.capo.rule, "capo.rule", {}, takes=4)
    if config.kind == "rl" and config.reward.name == "judge":
        runtime.role("judge")


def _check_models(name: str, stages: Stages, kept: dict[str, Path], dry: bool) -> None:
    config = stages[name]
    if config.wandb:
        require("wandb", "wandb")
    if config.tensorboard:
        require("tensorboard", "tensorboard")
    files = {
        "capo.file": config.capo.mode != "off" and config.capo.file,
        "demonstrations.file": config.kind == "sft" and config.demonstrations.file,
    }
    for key, file in files.items():
        if file and not Path(file).exists() and not _is_in_run(file, config):
            raise UserError(f"{file} does not exist; check {key}")

    # A dry run may be on a machine that lacks the models.
    if start := _stand_in(config.model, stages, kept, may_lack=dry):
        reference = config.reference and _stand_in(config.reference, stages, kept, may_lack=dry)
        runtime = Runtime(config.model_copy(update={"model": start, "reference": reference}))
        _ = runtime.policy, runtime.needs_reference and runtime.reference  # their engines and tokenizers
        if config.capo.by_units:
            capo.down_projections(_without_weights(start))

    # Whether a harness will ask for these cannot be known.
    on_demand = {"retriever.reranker": config.retriever.reranker}
    if config.retriever.kind == "dense":
        on_demand["retriever.encoder"] = config.retriever.encoder
    for role_name, role in config.roles.items():
        if role.served_by == "frozen":
            on_demand[f"roles.{role_name}.model"] = role.model
    for key, model in on_demand.items():
        try:
            if model:
                _stand_in(os.path.expanduser(model), stages, kept)
        except UserError as error:
            warn(f"stage {name} will fail if it uses {key}: {error}")


def _stand_in(model: str, stages: Stages, kept: dict[str, Path], may_lack: bool = False) -> str | None:
    """Where a model's config and tokenizer can be read now, or None if they cannot be yet."""
    # A stage's model differs only in its weights from the one that the stage starts from.
    for name, config in reversed(stages.items()):
        if stage_named(model) == name:
            if name in kept and (kept[name] / "model").is_dir():
                return str(kept[name] / "model")
            model = config.model
    needs_export = any(Path(model, name).is_file() for name in ("adapter_config.json", "checkpoint.json"))
    if needs_export or _is_in_run(model, config):
        return None
    path = locate(model, config)
    try:
        load_config(path)
    except UserError:
        if may_lack:
            return None
        raise
    return path


def _is_in_run(path: str, config: Config) -> bool:
    """The run may write or replace it before it is needed."""
    return Path(path).resolve().is_relative_to(Path(config.out).resolve())


def _data_paths(config: Config) -> list[str]:
    data = config.data
    return listed(data.train) + listed(data.valid) + listed(data.test) + listed(data.corpus)


def _without_weights(path: str) -> Any:
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(load_config(path))


def dry_run(stages: Stages) -> None:
    """Print the resolved config, then a few comment lines a stage. No weights or data are downloaded."""
    print(dump_stages(stages))
    for name, config in stages.items():
        work = f"{config.kind}, {config.steps} steps, harness {config.harness.name}"
        print(f"# stage {name}: {work}, on {device_type(config.device)}")
        if not any(path.startswith("hf://") for path in _data_paths(config)):
            print(f"#   {_counts(load_data(config.data, config.retriever))}")
        path = _stand_in(config.model, stages, {}, may_lack=True)
        if not path:
            print(f"#   memory unknown: the config of {config.model} cannot be read here")
            continue
        print("#   engine {}: {}".format(*choose_engine(path, config.engine)))
        for ranks in sorted({1, 8, int(os.environ.get("WORLD_SIZE", 1))}):
            parts = estimate_memory(config, path, ranks)
            detail = ", ".join(f"{part} {size:.1f}" for part, size in parts.items() if size >= 0.05)
            print(f"#   memory on each of {ranks} ranks: about {sum(parts.values()):.1f} GB ({detail})")


def estimate_memory(config: Config, path: str, ranks: int) -> dict[str, float]:
    """A rank's peak in gigabytes, by part. Frozen roles and a dense retriever come on top."""
    model = _without_weights(path)
    shape = model.config.get_text_config()
    memory = config.memory
    on_cpu = device_type(config.device) == "cpu"
    size = compute_dtype(config).itemsize  # bytes a number
    total = trained = model.num_parameters()
    if config.lora or config.capo.by_units:
        trained = 0
        for name, layer in decoder_layers(model).named_modules():
            if isinstance(layer, torch.nn.Linear) and ("mlp" in name or not config.capo.by_units):
                trained += config.lora.rank * sum(layer.weight.shape) if config.lora else layer.weight.numel()

    # A trained weight costs 4 bytes, Adam's moments 8, and its gradient 4: with CAPO, 4 a route.
    routes = 1 if config.capo.mode == "off" else len(config.capo.routes)
    frozen = total if config.lora else total - trained
    trainer = trained * (12 + 4 * routes) + frozen * size
    if config.critic:
        trainer += total * 16
    # Under LoRA the base weights are the reference. Another model is taken to be the policy's size.
    has_reference = Runtime(config).needs_reference and (config.reference or not config.lora)
    copies = total * size * (2 if has_reference else 1)

    # A pack keeps, in each layer, four wide tensors, a dozen narrow ones, and its gathered keys and values.
    heads = shape.num_attention_heads
    kv_heads = getattr(shape, "num_key_value_heads", None) or heads
    key_and_value = 2 * (getattr(shape, "head_dim", None) or shape.hidden_size // heads)
    gathered_heads = kv_heads if on_cpu or (size == 2 and flash_attn_2()) else heads
    nodes = max(memory.pack_nodes, config.budget.context)
    wide = getattr(shape, "intermediate_size", 4 * shape.hidden_size)
    activations = nodes * (4 * wide + 12 * shape.hidden_size)
    gathered = memory.pack_keys * gathered_heads * key_and_value
    layer = size * (activations + gathered)
    update = shape.num_hidden_layers * layer
    if config.optim.activation_checkpointing:  # each layer's input, and one layer in full
        update = shape.num_hidden_layers * nodes * shape.hidden_size * 4 + layer
    update += max(memory.pack_positions, config.budget.reply) * shape.vocab_size * 16  # four rows in fp32
    if size == 2 and ranks == 1:  # autocast's copy of the trained weights
        update += trained * size
    keys = shape.num_hidden_layers * memory.pool_tokens + memory.decode_keys
    rollout = size * keys * kv_heads * key_and_value
    if on_cpu:  # it samples from a packed copy of the weights
        rollout += size * total

    # The pool is freed before each update. But a CPU's allocator keeps what is freed, and finds little of it
    # a fit for the next phase. Over many steps it strands about another fp32 model's worth.
    stranded = min(update, rollout) + (0 if memory.release_every else total * 4)
    parts = {
        "trainer": trainer / ranks,
        "sampler and reference": copies,
        "activations or KV pool": max(update, rollout),
        "kept by the allocator": stranded if on_cpu else 0,
        "libraries": 0.7e9,
    }
    return {part: count / 1e9 for part, count in parts.items()}


def describe_stage(runtime: Runtime, name: str, data: Splits) -> None:
    config = runtime.config
    policy = runtime.policy
    dtype = str(compute_dtype(config)).removeprefix("torch.")
    print(
        f"stage {name}: {config.kind} from {config.model} on {device_type(config.device)} in {dtype};",
        f"engine {policy.engine} ({policy.why}); {policy.chat.syntax.name} tool calls",
    )
    print(_counts(data))
    searches = data.corpus or config.retriever.kind == "remote"
    if searches and getattr(runtime.harness, "func", None) is not harness.direct:
        tasks = random.Random(0).sample(data.train, min(len(data.train), 200))
        retriever = getattr(runtime.retriever, "first", runtime.retriever)  # a reranker would take minutes
        hits = retriever.search([task.question for task in tasks], 5)
        found = list(map(holds_answer, tasks, hits))
        print(f"retrieval: the answer is in the top 5 for {fmean(found):.0%} of {len(tasks)} questions")


def _counts(data: Splits) -> str:
    return f"questions: {len(data.train)} train, {len(data.valid)} valid, {len(data.test)} test"
