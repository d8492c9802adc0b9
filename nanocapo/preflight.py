"""What can be learned before training: mistakes in a config, the memory it needs, how good retrieval is."""

import os
import random
from pathlib import Path
from statistics import fmean

from nanocapo import harness
from nanocapo import model as loading
from nanocapo.config import Config, Stages, dump_stages
from nanocapo.data import Splits, is_function, listed, load_data
from nanocapo.data.tasks import SOURCES
from nanocapo.engine.footprint import estimate_memory, frozen_role_memory
from nanocapo.errors import UserError, require
from nanocapo.lookahead import Lookahead
from nanocapo.plugins import load_plug
from nanocapo.rewards import holds_answer
from nanocapo.run.folders import checkpoint_steps, record_questions
from nanocapo.runtime import Runtime, load_advantage, load_loss
from nanocapo.sft import load_teacher


def check(stages: Stages) -> None:
    """A mistake in the last stage should not wait until the first has been trained."""
    for name, config in stages.items():
        if not config.data.train:
            raise UserError(f"stage {name} has no questions; set data.train")
        for path in _paths(config):
            is_file = not (path.startswith(("toy:", "hf://")) or is_function(path))
            if is_file and not Path(path).expanduser().exists():
                raise UserError(f"{path} does not exist; check the paths under data")
        if config.lora:
            require("peft", "lora")
        Runtime(config)
        load_loss(config)
        load_teacher(config)
        load_advantage(config)
        if config.capo.rule:
            load_plug(config.capo.rule, "capo.rule", {}, takes=4)
        load_plug(config.tasks, "tasks", SOURCES, takes=2)


def _paths(config: Config) -> list[str]:
    data = config.data
    return listed(data.train) + listed(data.valid) + listed(data.test) + listed(data.corpus)


def dry_run(stages: Stages) -> None:
    """Print the resolved config, then a few comment lines a stage. No weights or data are downloaded."""
    print(dump_stages(stages))
    for name, config in stages.items():
        print(f"# stage {name}: {config.kind}, {config.steps} steps, harness {config.harness.name}")
        if not any(path.startswith("hf://") for path in _paths(config)):
            print(f"#   {_counts(load_data(config.data, config.retriever))}")
        start = Lookahead(stages, kept={}).stand_in(config.model)
        path = loading.locate(start, config)
        try:
            loading.load_config(path)
        except UserError as error:
            print(f"#   memory unknown: {error}")
            continue
        print("#   engine {}: {}".format(*loading.choose_engine(path, config.engine)))
        for world in sorted({1, 8, int(os.environ.get("WORLD_SIZE", 1))}):
            parts = estimate_memory(config, path, world)
            detail = ", ".join(f"{part} {size:.1f}" for part, size in parts.items() if size >= 0.05)
            print(f"#   memory on each of {world} ranks: about {sum(parts.values()):.1f} GB ({detail})")
        print(f"#   a frozen role in process, of this size, adds {frozen_role_memory(config, path):.1f} GB")


def describe_stage(runtime: Runtime, folder: Path, data: Splits) -> None:
    """Say what is about to be trained, and save which questions are held out."""
    config = runtime.config
    policy = runtime.policy
    dtype = str(loading.compute_dtype(config)).removeprefix("torch.")
    print(
        f"stage {folder.name}: {config.kind} from {config.model} in {dtype};",
        f"engine {policy.engine} ({policy.why}); {policy.chat.syntax.name} tool calls",
    )
    print(_counts(data))
    record_questions(folder, data, resuming=bool(checkpoint_steps(folder)))

    searches = data.corpus or config.retriever.kind == "remote"
    if searches and getattr(runtime.harness, "func", None) is not harness.direct:
        tasks = random.Random(0).sample(data.train, min(len(data.train), 200))
        retriever = getattr(runtime.retriever, "first", runtime.retriever)  # a reranker would take minutes
        hits = retriever.search([task.question for task in tasks], 5)
        found = list(map(holds_answer, tasks, hits))
        print(f"retrieval: the answer is in the top 5 for {fmean(found):.0%} of {len(tasks)} questions")


def _counts(data: Splits) -> str:
    return f"questions: {len(data.train)} train, {len(data.valid)} valid, {len(data.test)} test"
