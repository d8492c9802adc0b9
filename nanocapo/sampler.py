"""Sampling: the `tree` engine, with one KV entry a trie node, and the plain `hf` engine beside it.

Both draw tokens alike, so they follow our settings alone, whatever a model's generation config says.
The tree engine's decode step is in support/model/_decoding.py.
"""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig

from nanocapo.chat import ReplyText
from nanocapo.config import Memory
from nanocapo.cpu import forwarding
from nanocapo.engine._customised import customisations
from nanocapo.engine._decoding import COARSE, FINE, Draw, Row, Shape, Step, draw
from nanocapo.engine._graphs import Graphs
from nanocapo.engine._native import CpuKernels
from nanocapo.engine._parity import unscaled_length
from nanocapo.engine._swaps import cpu_kernels, for_sampling
from nanocapo.model import kv_shape
from nanocapo.reasoning import end_of_stop
from nanocapo.tree import Layout, Run, Trie

_KEPT_STEPS = 64  # shapes of the decode step whose buffers and graphs are kept


@dataclass
class Request:
    prompt: list[int]
    reply: ReplyText
    max_tokens: int
    temperature: float = 0.0  # 0 is greedy
    stop: Sequence[str] = ()
    rng: random.Random = field(default_factory=random.Random)  # its own, so its batch does not matter
    logprobs: list[float] = field(default_factory=list)
    finish: str = ""

    def push(self, token: int, logprob: float) -> None:
        self.reply.push(token)
        self.logprobs.append(logprob)
        if token in self.reply.chat.end_ids:
            self.finish = "eos"
        elif self._reached_a_stop():
            self.finish = "stop"
        elif len(self.logprobs) >= self.max_tokens:
            self.finish = "length"

    def _reached_a_stop(self) -> bool:
        text = self.reply.text
        start, _ = self.reply.spans[-1]
        just_written = any(stop in text[max(start - len(stop), 0) :] for stop in self.stop)
        return just_written and end_of_stop(text, self.stop, self.reply.awaited) is not None

    def dictate(self, text: str) -> None:
        """Fill the reply as if `text` had been sampled: the same stop strings and limits end it."""
        chat = self.reply.chat
        if self.reply.awaited:  # the prompt has opened a thought
            text = text.removeprefix("<think>") if self.reply.awaited in text else self.reply.awaited + text
        for token in [*chat.encode(text), chat.end_of_turn]:
            if not self.finish:
                self.push(token, 0.0)
        self.logprobs.clear()


def pick(logits: Tensor, requests: Sequence[Request]) -> None:
    """Give each request its next token, from logits [B, vocab]."""
    settings = [(request.temperature, request.rng.random()) for request in requests]
    temperature, uniform = torch.tensor(settings, device=logits.device).T[..., None]  # each [B, 1]
    tokens, logprobs = draw(logits, temperature, uniform)
    for request, [token], [logprob] in zip(requests, tokens.tolist(), logprobs.tolist()):
        request.push(token, logprob)


def new_pool(model: Any, slots: int) -> dict[int, Tensor]:
    """Layer -> room for keys and values [2, slots, Hkv, d]."""
    shape = (2, slots, *kv_shape(model.config))
    pool = {}
    for layer in range(model.config.get_text_config().num_hidden_layers):
        pool[layer] = torch.empty(shape, dtype=model.dtype, device=model.device)
    return pool


@dataclass
class _Decoding:
    """A request whose reply is under way. All of it is in the trie but the last token drawn."""

    request: Request
    index: int  # in its batch
    node: int  # the last of its path

    def row(self) -> Row:
        prompt_end = len(self.request.prompt) - 1
        reply = self.request.reply.ids
        return Row(reply[-1], prompt_end + len(reply), prompt_end + self.request.max_tokens - 1)


class TreeSampler:
    """A trie node's number is its slot in the KV pool, so a prefix is computed once for all who share it."""

    def __init__(self, model: Any, limits: Memory, cuda_graphs: bool = False) -> None:
        self.model = model
        self.limits = limits
        self._buckets = FINE if model.device.type == "cpu" else COARSE
        self._graphs = Graphs() if cuda_graphs and model.device.type == "cuda" else None
        self._kernels: CpuKernels | None = None
        self._customisations = customisations(model)
        self.clear()

    def clear(self) -> None:
        """Forget the cache, and free its memory for the update. New weights make it wrong."""
        self.trie = Trie()
        self.pool: dict[int, Tensor] = {}
        self.linears: dict[Any, Any] = {}  # module -> a faster forward, with the present weights
        self._drop_steps()

    def _drop_steps(self) -> None:
        self._steps: dict[Shape, Step] = {}
        if self._graphs:
            self._graphs.clear()

    @torch.inference_mode()
    def generate(self, requests: Sequence[Request]) -> None:
        if (customised := customisations(self.model)) != self._customisations:
            self._customisations = customised
            self.clear()  # a new hook makes the cache as wrong as new weights do
        try:
            self._generate(requests)
        except BaseException:  # such as Ctrl-C; the trie may now hold nodes whose keys were never written
            self.clear()
            raise

    def _generate(self, requests: Sequence[Request]) -> None:
        if not self.pool:
            self.pool = new_pool(self.model, 0)
            self._kernels = cpu_kernels(self.model)
            self.linears = for_sampling(self.model, self._kernels)
        with forwarding(self.linears):
            # Sorted, a prompt comes before those that extend it and next to those that share most with it.
            for batch in self._batches(sorted(requests, key=lambda request: request.prompt)):
                self._make_room(batch)
                paths, logits = self._prefill(batch)
                pick(logits, batch)
                self._decode(batch, paths)

    def _batches(self, requests: Sequence[Request]) -> Iterator[list[Request]]:
        """Batches that fit the pool, and the cap on keys, even if every reply runs its full length."""
        batch: list[Request] = []
        prompts = Trie()
        slots = longest = 0
        for request in requests:
            length = len(request.prompt) + request.max_tokens
            _, new = prompts.insert(request.prompt)
            slots += new + request.max_tokens
            longest = max(longest, length)
            keys = longest * (len(batch) + 1)
            if batch and (slots > self.limits.pool_tokens or keys > self.limits.decode_keys):
                yield batch
                batch = []
                prompts = Trie()
                prompts.insert(request.prompt)
                slots = longest = length
            batch.append(request)
        yield batch

    def _make_room(self, batch: Sequence[Request]) -> None:
        """If the batch might not fit, evict all that it does not use. The pool grows as it is needed."""
        prompts = Trie()
        in_use: set[int] = set()
        needed = 0
        for request in batch:
            cached = self.trie.match(request.prompt)
            in_use.update(cached)
            _, new_in_batch = prompts.insert(request.prompt)
            needed += min(len(request.prompt) - len(cached), new_in_batch) + request.max_tokens
        if len(self.trie) + needed > self.limits.pool_tokens:
            self.trie.keep(in_use)

        nodes = len(self.trie) + needed - len(batch)  # a reply's last token is never computed
        nodes = max(nodes, len(self.trie) + len(self.trie.freed))
        scratch = self._buckets.rows(len(batch)) * self._buckets.round
        slots = self.pool[0].shape[1]
        if nodes + scratch > slots:
            # Growing copies the pool, so take half as much again; with graphs, which point into it, take all.
            most = self.limits.pool_tokens
            ample = most if self._graphs else min(slots * 3 // 2, most - scratch)
            self._grow(max(nodes, ample) + scratch)

    def _grow(self, slots: int) -> None:
        self._drop_steps()  # each points into the old pool
        for layer, old in self.pool.items():
            self.pool[layer] = old.new_empty(2, slots, *old.shape[2:])
            self.pool[layer][:, : old.shape[1]] = old

    def _prefill(self, batch: Sequence[Request]) -> tuple[list[list[int]], Tensor]:
        """Each prompt's path, and the logits [B, vocab] at its end. Only uncached tokens are computed."""
        paths = []
        row_of: dict[int, int] = {}  # a prompt's last node -> its row of logits
        chunks: list[list[Run]] = []  # a forward pass each
        room = 0
        for request in batch:
            path, new = self.trie.insert(request.prompt)
            paths.append(path)
            if path[-1] in row_of:
                continue
            row_of[path[-1]] = len(row_of)
            count = max(new, 1)  # logits are not cached, so the last token is always computed
            if count > room:
                chunks.append([])
                room = self.limits.pack_nodes
            chunks[-1].append(Run(request.prompt[-count:], list(path)))
            room -= count
        logits = torch.cat([self._forward(chunk) for chunk in chunks])
        rows = [row_of[path[-1]] for path in paths]
        return paths, logits[rows]

    def _decode(self, batch: Sequence[Request], paths: list[list[int]]) -> None:
        """Rounds of a few tokens. After each, what was drawn joins the trie and finished requests leave."""
        table = self._path_table(batch, paths)
        live = [_Decoding(request, index, paths[index][-1]) for index, request in enumerate(batch)]
        while live := [decoding for decoding in live if not decoding.request.finish]:
            step, row_of = self._load_step(live, table)
            drawn, logprobs = step.play_round()
            computed = []
            for decoding, row, own_tokens, own_logprobs in zip(live, row_of, drawn, logprobs):
                for slot, token, logprob in zip(step.slots[row], own_tokens, own_logprobs):
                    if decoding.request.finish:  # the rest of its round overshot
                        break
                    fed = decoding.row()
                    decoding.node = self.trie.add(decoding.node, fed.token)
                    computed.append((decoding.index, fed.position, decoding.node, slot))
                    decoding.request.push(token, logprob)
            self._store(computed, table)

    def _store(self, computed: list[tuple[int, int, int, int]], table: Tensor) -> None:
        """Extend the paths by a round's nodes, and move to them what was written to scratch slots."""
        indices, positions, nodes, _ = torch.tensor(computed, device=table.device).T
        table[indices, positions] = nodes
        # One write a node, so that runs repeat.
        slot_of = {node: slot for _, _, node, slot in computed if slot != node}
        if not slot_of:
            return
        nodes, slots = torch.tensor(list(slot_of.items()), device=table.device).T
        for cache in self.pool.values():
            cache.index_copy_(1, nodes, cache.index_select(1, slots))

    def _path_table(self, batch: Sequence[Request], paths: list[list[int]]) -> Tensor:
        """[requests, width]: each one's path, with room for its reply. It stays on the device."""
        longest = max(len(request.prompt) + request.max_tokens for request in batch)
        table = np.zeros((len(batch), self._buckets.width(longest + self._buckets.round)), np.int64)
        for row, path in zip(table, paths):
            row[: len(path)] = path
        return torch.from_numpy(table).to(self.model.device)

    def _load_step(self, live: Sequence[_Decoding], table: Tensor) -> tuple[Step, list[int]]:
        """The step whose shape fits these requests, ready for a round, and the row of each."""
        buckets = self._buckets
        rows: list[Row] = []
        indices = []
        draws = []
        row_at: dict[int, int] = {}
        # Requests that have sampled alike share a node and a row, unless they could part within the round.
        by_node = buckets.round == 1
        for decoding in live:
            request = decoding.request
            place = decoding.index
            if by_node:  # its node is made now, so that the step can write there; `_decode` finds it again
                place = self.trie.add(decoding.node, request.reply.ids[-1])
            if place not in row_at:
                row_at[place] = len(rows)
                rows.append(decoding.row())
                indices.append(decoding.index)
            uniforms = [request.rng.random() for _ in range(buckets.round)]
            draws.append(Draw(row_at[place], request.temperature, uniforms))

        width = buckets.width(max(row.position for row in rows) + buckets.round)
        end_ids = set.intersection(*(decoding.request.reply.chat.end_ids for decoding in live))
        shape = Shape(
            rows=buckets.rows(len(rows)),
            draws=buckets.rows(len(draws)),
            shares_rows=len(rows) < len(draws),
            width=width,
            round=buckets.round,
            end_ids=tuple(end_ids),
        )
        is_new = shape not in self._steps
        if is_new:
            if len(self._steps) == _KEPT_STEPS:
                self._drop_steps()
            self._steps[shape] = Step(self.model, self.pool, shape, self._kernels)
        step = self._steps[shape]
        step.load(rows, table[indices, :width], draws, nodes=list(row_at) if by_node else None)
        if is_new and self._graphs:
            self._graphs.capture(step)
        return step, [each.row for each in draws]

    def _forward(self, runs: Sequence[Run]) -> Tensor:
        layout = Layout(runs, self.model.device, self.pool)
        last = layout.offsets[0][1:].long() - 1
        return self.model(**layout.inputs(), use_cache=False, logits_to_keep=last).logits[0]


class HFSampler:
    """`model.generate` with its own KV cache, started afresh for each batch. It runs any causal LM."""

    def __init__(self, model: Any, limits: Memory) -> None:
        self.model = model
        self.limits = limits
        model.generation_config = GenerationConfig()  # or its penalties would act before `pick` does

    def clear(self) -> None:
        """It keeps nothing between calls."""

    def generate(self, requests: Sequence[Request]) -> None:
        longest = max(len(request.prompt) for request in requests) + max(r.max_tokens for r in requests)
        size = max(self.limits.pool_tokens // longest, 1)
        if longest > unscaled_length(self.model.config):  # a long row would rescale the others' positions
            size = 1
        for start in range(0, len(requests), size):
            self._generate(requests[start : start + size])

    def _generate(self, batch: Sequence[Request]) -> None:
        device = self.model.device
        width = max(len(request.prompt) for request in batch)
        ids = torch.zeros(len(batch), width, dtype=torch.long)
        mask = torch.zeros_like(ids)
        for row, request in enumerate(batch):  # padded on the left
            ids[row, -len(request.prompt) :] = torch.tensor(request.prompt)
            mask[row, -len(request.prompt) :] = 1

        def force_our_pick(_: Tensor, scores: Tensor) -> Tensor:
            live = [i for i, request in enumerate(batch) if not request.finish]
            pick(scores[live], [batch[i] for i in live])
            tokens = torch.tensor([[request.reply.ids[-1]] for request in batch], device=device)
            return torch.full_like(scores, -torch.inf).scatter(1, tokens, 0.0)

        def finished(*_: Any, **__: Any) -> Tensor:
            return torch.tensor([bool(request.finish) for request in batch], device=device)

        settings = GenerationConfig(max_new_tokens=max(r.max_tokens for r in batch), do_sample=False)
        self.model.generate(
            ids.to(device),
            attention_mask=mask.to(device),
            generation_config=settings,
            logits_processor=[force_our_pick],
            stopping_criteria=[finished],
        )
