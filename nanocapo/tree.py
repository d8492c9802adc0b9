"""The token trie, and the packs of calls that go through the model together.

The calls of a step share long prefixes: the system prompt, a group's question, an episode's earlier turns.
Insert them into a trie one after another: each adds an unbranched run of new nodes, the end of its own path.
A run attends to its path, causally, with position = depth. So a stock model computes every shared prefix
once, and gives exactly what it would give on the separate sequences. attention.py does the attending.

    sequences   a b c d      nodes  0 1 2 3     runs  [a b c d] sees 0 1 2 3
                a b x y             0 1 4 5           [x y]     sees 0 1 4 5

A pack is as many calls as fit in one forward pass. Start at `token_logprobs`.
The `hf` engine is the plain way, for models whose attention this cannot express: one sequence a pack.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nanocapo.attention import KVPool, Layout
from nanocapo.config import Memory
from nanocapo.errors import UserError
from nanocapo.records import Call

ROOT = -1


class Trie:
    """Nodes are numbered from 0 as they are made. Those of removed nodes are used again."""

    def __init__(self) -> None:
        self.child: dict[tuple[int, int], int] = {}  # (parent, token) -> node
        self.freed: list[int] = []

    def __len__(self) -> int:
        return len(self.child)

    def add(self, parent: int, token: int) -> int:
        edge = (parent, token)
        if edge not in self.child:
            self.child[edge] = self.freed.pop() if self.freed else len(self.child)
        return self.child[edge]

    def match(self, tokens: Sequence[int]) -> list[int]:
        """The path of the longest prefix that is already here."""
        path = []
        node = ROOT
        for token in tokens:
            if (node, token) not in self.child:
                break
            node = self.child[node, token]
            path.append(node)
        return path

    def insert(self, tokens: Sequence[int]) -> tuple[list[int], int]:
        """The path of `tokens`, and how many nodes at its end are new."""
        path = self.match(tokens)
        new_tokens = tokens[len(path) :]
        for token in new_tokens:
            parent = path[-1] if path else ROOT
            path.append(self.add(parent, token))
        return path, len(new_tokens)

    def keep(self, nodes: set[int], size: int = 0) -> None:
        """The sampler's eviction: drop other nodes, newest first, down to `size`. `nodes` are whole paths."""
        for edge, node in reversed(list(self.child.items())):
            if node not in nodes and len(self) > size:
                self.remove(edge)

    def remove(self, edge: tuple[int, int]) -> None:
        self.freed.append(self.child.pop(edge))


@dataclass
class Run:
    tokens: Sequence[int]  # those to compute: the last of the path
    path: list[int]  # nodes, from the root


def model_inputs(runs: Sequence[Run], device: torch.device, pool: KVPool | None = None) -> dict[str, Any]:
    """Keyword arguments for one forward pass over the runs, laid end to end as one row of N tokens."""
    tokens: list[int] = []
    positions: list[int] = []
    nodes: list[int] = []
    keys: list[int] = []
    for run in runs:
        start = len(run.path) - len(run.tokens)
        tokens += run.tokens
        positions += range(start, len(run.path))
        nodes += run.path[start:]
        keys += run.path
    lengths = [len(run.tokens) for run in runs]
    depths = [len(run.path) for run in runs]
    return {
        "input_ids": _as_tensor(tokens, device)[None],  # [1, N]
        "position_ids": _as_tensor(positions, device)[None],
        "layout": Layout(_as_tensor(keys, device), lengths, depths, _as_tensor(nodes, device), pool),
        "use_cache": False,
    }


def _as_tensor(numbers: list[int], device: torch.device) -> Tensor:
    array = np.array(numbers, np.int64)  # several times as fast as torch.tensor on a long list
    return torch.from_numpy(array).to(device)


@dataclass
class Pack:
    """Whole calls that go through the model together. An empty pack is padding that keeps ranks in step."""

    members: list[int] = field(default_factory=list)  # indices of its calls
    trie: Trie = field(default_factory=Trie)
    runs: list[Run] = field(default_factory=list)
    # Only sampled tokens are listed here, so prompts and search results carry no loss and need no mask.
    predictors: list[int] = field(default_factory=list)  # per sampled token, the node before it
    targets: list[int] = field(default_factory=list)  # per sampled token, its id

    def add(self, index: int, call: Call) -> None:
        tokens = _context(call)
        path, new = self.trie.insert(tokens)
        if self.runs and path[: len(path) - new] == self.runs[-1].path:  # a later turn lengthens the run
            new += len(self.runs.pop().tokens)
        if new:
            self.runs.append(Run(tokens[-new:], path))
        self.members.append(index)
        self.targets += call.sampled_ids
        self.predictors += path[-len(call.sampled_ids) :]

    def inputs(self, device: torch.device, engine: str) -> dict[str, Any]:
        runs = self.runs or [Run([0], [0])]
        inputs = model_inputs(runs, device)
        if engine == "tree":
            return inputs
        if len(runs[-1].path) < len(self.trie):
            raise UserError("this pack branches, which the hf engine cannot run; pack it with engine='hf'")
        return {"input_ids": inputs["input_ids"], "use_cache": False}


def _context(call: Call) -> list[int]:
    return call.prompt_ids + call.sampled_ids[:-1]  # the last sampled token predicts nothing


def pack_calls(
    calls: Sequence[Call], limits: Memory, engine: str = "tree", together: Sequence[int] | None = None
) -> list[Pack]:
    """Sort calls, so that neighbours share the longest prefixes, and cut the list where a cap is reached.

    Calls with the same number in `together` are never parted. What is over a cap by itself shares its
    pack only with its own prefixes.
    """
    order = sorted(range(len(calls)), key=lambda index: _context(calls[index]))
    bundles = [[index] for index in order]
    if together:
        order.sort(key=together.__getitem__)
        bundles = [list(indices) for _, indices in groupby(order, together.__getitem__)]

    packs: list[Pack] = []
    for indices in bundles:
        bundle = [calls[index] for index in indices]
        if not packs or not _fits(packs[-1], bundle, limits, engine):
            packs.append(Pack())
        for index, call in zip(indices, bundle):
            if engine == "hf" and _branches(packs[-1], call):
                raise UserError(
                    "the hf engine cannot pack an episode that branches; unset memory.pack_whole_episodes"
                )
            packs[-1].add(index, call)
    return packs


def _branches(pack: Pack, call: Call) -> bool:
    shared = pack.trie.match(_context(call))
    return len(shared) < len(pack.trie)


def _fits(pack: Pack, bundle: Sequence[Call], limits: Memory, engine: str) -> bool:
    if engine == "hf" and _branches(pack, bundle[0]):
        return False
    nodes = len(pack.trie)  # each costs activations
    positions = len(set(pack.predictors))  # each a row of logits
    keys = sum(len(run.path) for run in pack.runs)  # each a copy of a key and value
    bundled = Trie()
    for call in bundle:
        tokens = _context(call)
        new_to_pack = len(tokens) - len(pack.trie.match(tokens))
        _, new_to_bundle = bundled.insert(tokens)
        nodes += min(new_to_pack, new_to_bundle)
        positions += len(call.sampled_ids)
        keys += len(tokens)
    if nodes == len(bundled):  # the pack is a prefix of the bundle, which alone would be as large
        return positions <= limits.pack_positions
    return nodes <= limits.pack_nodes and positions <= limits.pack_positions and keys <= limits.pack_keys


def engine_of(model: Any) -> str:
    return "tree" if model.config.get_text_config()._attn_implementation == "tree" else "hf"


def token_logprobs(model: Any, pack: Pack, engine: str, temperature: float = 1.0) -> tuple[Tensor, Tensor]:
    """log p and entropy of a pack's T sampled tokens, in order; p = softmax(logits / temperature).

    Logits are made once for each of the P distinct predicting nodes, however many calls pass through it.
    """
    if engine_of(model) != engine:  # stock attention would let one branch see another
        raise UserError("the tree engine, and no other, needs a model loaded with attn_implementation='tree'")
    predictors = _as_tensor(pack.predictors, model.device)
    targets = _as_tensor(pack.targets, model.device)
    nodes, rows = predictors.unique(return_inverse=True)  # [P], and each token's row among them [T]
    if not pack.members:  # padding still needs a forward pass
        nodes = nodes.new_zeros(1)

    # The root model picks the positions: its head, called apart, fails under FSDP2 and may skip a scaling.
    output = model(**pack.inputs(model.device, engine), logits_to_keep=nodes)
    logits = output.logits[0].float()  # [P, vocab]
    if temperature != 1:
        logits = logits / temperature
    logp = logits.log_softmax(-1)
    entropy = -(logp.exp() * logp).sum(-1)
    return logp[rows, targets], entropy[rows]
