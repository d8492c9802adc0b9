"""Small models, made-up calls, scripted episodes and the oracles that tests compare with."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
import transformers

from nanocapo import distributed, ppo
from nanocapo import train as train_script
from nanocapo.config import Config
from nanocapo.learner import Learner, load_policy
from nanocapo.model import tiny_model
from nanocapo.records import Call, Episode, Task
from nanocapo.rollout import rollout
from nanocapo.runtime import Runtime
from nanocapo.storage import read_rows

HOME = Path(__file__).resolve().parent.parent
LOT = f"{HOME}/tests/lot.py:reward"
FAMILIES = ["llama", "qwen2", "qwen3"]
CPU = torch.device("cpu")
TASK = Task("q", "Who governs Oz?", ["Ozma"])


def make_config(**settings):
    data = {"train": "toy:train?size=10", "corpus": "toy:corpus?size=10"}
    return Config(**{"model": "tiny", "device": "cpu", "precision": "fp32", "data": data} | settings)


def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(tiny_model())


def save_random_model(folder, family="llama", seed=0, **changes):
    """Weights large enough for attention to matter, with the tiny model's tokenizer."""
    words = tokenizer()
    shape = {"hidden_size": 32, "intermediate_size": 44, "num_hidden_layers": 3, "head_dim": 8}
    shape |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}
    shape |= {"vocab_size": len(words), "bos_token_id": None, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(family, eos_token_id=words.eos_token_id, **shape | changes)
    torch.manual_seed(seed)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    words.save_pretrained(folder)
    return str(folder)


def stock_model(path):
    return transformers.AutoModelForCausalLM.from_pretrained(path, attn_implementation="eager").eval()


def stock_logprobs(model, call, temperature=1.0):
    """The oracle: one whole sequence through an unchanged transformers model."""
    ids = torch.tensor([call.prompt_ids + call.sampled_ids], device=model.device)
    logp = (model(ids).logits[0, len(call.prompt_ids) - 1 : -1].float() / temperature).log_softmax(-1)
    return logp[range(len(logp)), call.sampled_ids]


def gradients(model, loss):
    named = dict(model.named_parameters())
    return dict(zip(named, torch.autograd.grad(loss, list(named.values()), retain_graph=True)))


def relative_error(ours, theirs):
    """Over all tensors of two dicts, taken as one vector."""
    assert ours.keys() == theirs.keys()
    ours, theirs = (torch.cat([side[name].flatten().float() for name in ours]) for side in (ours, theirs))
    assert theirs.norm() > 0
    return ((ours - theirs).norm() / theirs.norm()).item()


def make_call(prompt, sampled, advantage=1.0, routes=None, role="agent"):
    call = Call(role, role, None, [], trained=True, prompt_ids=list(prompt), sampled_ids=list(sampled))
    call.advantage, call.routes = advantage, routes or [0] * len(call.sampled_ids)
    return call


def random_calls(rng, count):
    """Each prompt starts from any prefix of an earlier call. Few token ids, so that branches also merge."""
    calls = []
    for _ in range(count):
        earlier = rng.choice(calls) if calls and rng.random() < 0.85 else make_call([], [])
        prefix = earlier.prompt_ids + earlier.sampled_ids
        prefix = prefix[: rng.choice([len(prefix), len(earlier.prompt_ids), rng.randint(0, len(prefix))])]
        prompt = prefix + rng.choices(range(5, 9), k=rng.randint(0 if prefix else 1, 6))
        sampled = rng.choices(range(5, 9), k=rng.randint(1, 6))
        calls.append(make_call(prompt, sampled, rng.uniform(-1, 1), rng.choices([0, 1], k=len(sampled))))
    return calls


def episode_of(*calls, reward=1.0, group=0):
    return Episode("q", "?", calls=list(calls), reward=reward, group=group)


def make_updater(config, routing=None):
    """What `train.update` works on, and that function with it filled in."""
    runtime = Runtime(config, training=True)
    policy = Learner(load_policy(config, runtime.policy.engine, routing), config)
    critic = config.critic and Learner(ppo.load_critic(config, runtime.policy.engine), config)

    def update(episodes, step):
        return train_script.update(runtime, policy, critic, routing, episodes, step)

    return SimpleNamespace(config=config, runtime=runtime, policy=policy, critic=critic, update=update)


def update_gradient(config, episodes, routing=None):
    """The gradient that a real update hands to the optimiser, before any clipping, and its metrics."""
    updater, found = make_updater(config, routing), {}
    updater.config.optim.clip = 1e30

    def record():
        found.update(
            {name: distributed.whole(p.grad).clone() for name, p in updater.policy.parameters.items()}
        )

    updater.policy.optimizer.step = record
    return found, updater.update(episodes, step=1)


def play_script(config, replies, task=TASK, **runtime_parts):
    """One episode through the real harness. `replies` are the policy's, or a function of the turn."""
    runtime, queue = Runtime(config), [] if callable(replies) else list(replies)
    vars(runtime).update(runtime_parts)

    async def teacher(task, episode, turn, env):
        return replies(turn) if callable(replies) else queue.pop(0)

    [episode] = rollout(runtime, [task], "test", teacher=teacher)
    return episode


class FixedRetriever:
    """Gives the same passages for any query, or what a function of the query gives."""

    def __init__(self, passages):
        self.passages, self.identity = passages, {"kind": "fixed"}

    def search(self, queries, k):
        return [(self.passages(q) if callable(self.passages) else self.passages)[:k] for q in queries]


def call_main(module, *arguments):
    with patch.object(sys, "argv", [module.__file__, *map(str, arguments)]):
        module.main()


def train(config, *arguments):
    """train.py, in this process."""
    call_main(train_script, "--config", config, *arguments)


def command(script, *arguments, ranks=0):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    launcher = [*torchrun, f"--nproc-per-node={ranks}"] if ranks else []
    return [sys.executable, *launcher, str(HOME / script), *map(str, arguments)]


def run_script(script, *arguments, ranks=0, fails=False, **options):
    done = subprocess.run(
        command(script, *arguments, ranks=ranks), capture_output=True, text=True, timeout=400, **options
    )
    assert bool(done.returncode) == fails, done.stdout + done.stderr
    return done


def metrics(run, stage=None):
    """A run's metrics rows, without their timings."""
    rows = [row for row in read_rows(run / "metrics.jsonl") if stage in (None, row["stage"])]
    return [{key: value for key, value in row.items() if not key.startswith("time/")} for row in rows]


def weights(folder):
    return stock_model(folder).state_dict()


def same_weights(first, second):
    first, second = weights(first), weights(second)
    return all(torch.equal(first[name], second[name]) for name in first)
