"""Sampling: the `tree` engine, with one KV entry a trie node, and the plain `hf` engine beside it.

Both draw tokens through `pick`, so they follow our settings alone, whatever a model's generation config says.
"""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from support.chat import ReplyText
from support.config import Memory
from support.cpu import forwarding, packed_linears
from support.models import kv_shape
from tree import Layout, Run, Trie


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
        text, start = self.reply.text, self.reply.spans[-1][0]
        if token in self.reply.chat.end_ids:
            self.finish = "eos"
        elif any(stop in text[max(start - len(stop), 0) :] for stop in self.stop):
            self.finish = "stop"
        elif len(self.logprobs) >= self.max_tokens:
            self.finish = "length"


def pick(logits: Tensor, requests: Sequence[Request]) -> None:
    """Give each request its next token, from logits [B, vocab], by inverting the CDF at one uniform draw."""
    settings = [(r.temperature or 1.0, r.rng.random(), r.temperature == 0) for r in requests]
    temperature, uniform, greedy = torch.tensor(settings, device=logits.device).T[..., None]  # each [B, 1]
    logp = (logits.float() / temperature).log_softmax(-1)
    cdf = logp.exp().cumsum(-1)
    drawn = torch.searchsorted(cdf, uniform * cdf[:, -1:]).clamp(max=cdf.shape[1] - 1)
    tokens = torch.where(greedy.bool(), logp.argmax(-1, keepdim=True), drawn) if greedy.any() else drawn
    for request, token, logprob in zip(
        requests, tokens[:, 0].tolist(), logp.gather(1, tokens)[:, 0].tolist()
    ):
        request.push(token, logprob)


def new_pool(model: Any, slots: int) -> dict[int, Tensor]:
    """Layer -> room for keys and values [2, slots, Hkv, d]."""
    shape, layers = (2, slots, *kv_shape(model.config)), range(model.config.num_hidden_layers)
    return {layer: torch.empty(shape, dtype=model.dtype, device=model.device) for layer in layers}


class TreeSampler:
    """A trie node's number is its slot in the KV pool, so a prefix is computed once for all who share it."""

    def __init__(self, model: Any, limits: Memory) -> None:
        self.model, self.limits = model, limits
        self.clear()

    def clear(self) -> None:
        """Forget the cache, and free its memory for the update. New weights make it wrong."""
        self.trie = Trie()
        self.pool: dict[int, Tensor] = {}
        self.linears: dict[Any, Any] = {}

    @torch.inference_mode()
    def generate(self, requests: Sequence[Request]) -> None:
        if not self.pool:
            self.pool, self.linears = new_pool(self.model, 0), packed_linears(self.model)
        with forwarding(self.linears):
            # Sorted, a prompt comes before those that extend it and next to those that share most with it.
            for batch in self._batches(sorted(requests, key=lambda request: request.prompt)):
                self._make_room(batch)
                paths, logits = self._prefill(batch)
                self._decode(batch, paths, logits)

    def _batches(self, requests: Sequence[Request]) -> Iterator[list[Request]]:
        """Batches that fit the pool, and the cap on keys, even if every reply runs its full length."""
        batch: list[Request] = []
        prompts, slots, longest = Trie(), 0, 0
        for request in requests:
            length = len(request.prompt) + request.max_tokens
            slots += prompts.insert(request.prompt)[1] + request.max_tokens
            longest = max(longest, length)
            if batch and (
                slots > self.limits.pool_tokens or longest * (len(batch) + 1) > self.limits.decode_keys
            ):
                yield batch
                batch, prompts, slots, longest = [], Trie(), length, length
                prompts.insert(request.prompt)
            batch.append(request)
        yield batch

    def _make_room(self, batch: Sequence[Request]) -> None:
        """If the batch might not fit, evict all that it does not use. The pool grows only as it must."""
        cached, prompts = [self.trie.match(request.prompt) for request in batch], Trie()
        needed = sum(
            min(len(r.prompt) - len(path), prompts.insert(r.prompt)[1]) + r.max_tokens
            for r, path in zip(batch, cached)
        )
        if len(self.trie) + needed > self.limits.pool_tokens:
            self.trie.keep({node for path in cached for node in path})
        for layer, old in self.pool.items():
            if len(self.trie) + needed > (slots := old.shape[1]):
                self.pool[layer] = old.new_empty(2, len(self.trie) + needed, *old.shape[2:])
                self.pool[layer][:, :slots] = old

    def _prefill(self, batch: Sequence[Request]) -> tuple[list[list[int]], Tensor]:
        """Each prompt's path, and the logits [B, vocab] at its end. Only uncached tokens are computed."""
        paths, chunks = [], [list[Run]()]
        row: dict[int, int] = {}  # a prompt's last node -> its row of logits
        for request in batch:
            path, new = self.trie.insert(request.prompt)
            paths.append(path)
            if path[-1] not in row:
                row[path[-1]] = len(row)
                run = Run(request.prompt[-max(new, 1) :], path[:])  # logits are not cached: redo the last
                if chunks[-1] and sum(len(r.tokens) for r in [*chunks[-1], run]) > self.limits.pack_nodes:
                    chunks.append([])
                chunks[-1].append(run)
        logits = torch.cat([self._forward(chunk) for chunk in chunks])
        return paths, logits[[row[path[-1]] for path in paths]]

    def _decode(self, batch: Sequence[Request], paths: list[list[int]], logits: Tensor) -> None:
        live = list(zip(batch, paths))
        while True:
            pick(logits, [request for request, _ in live])
            if not (live := [(request, path) for request, path in live if not request.finish]):
                return
            runs: dict[int, Run] = {}  # rows that have sampled alike so far stand on one node
            for request, path in live:
                path.append(self.trie.add(path[-1], request.reply.ids[-1]))
                runs[path[-1]] = Run(request.reply.ids[-1:], path)
            row = {node: i for i, node in enumerate(runs)}
            logits = self._forward(list(runs.values()))[[row[path[-1]] for _, path in live]]

    def _forward(self, runs: Sequence[Run]) -> Tensor:
        layout = Layout(runs, self.model.device, self.pool)
        last = layout.offsets[0][1:].long() - 1
        return self.model(**layout.inputs(), use_cache=False, logits_to_keep=last).logits[0]


class HFSampler:
    """`model.generate` with its own KV cache, started afresh for each batch. It runs any causal LM."""

    def __init__(self, model: Any, limits: Memory) -> None:
        self.model, self.limits = model, limits
        model.generation_config = GenerationConfig()  # or its penalties would act before `pick` does

    def clear(self) -> None:
        """It keeps nothing between calls."""

    def generate(self, requests: Sequence[Request]) -> None:
        longest = max(len(request.prompt) for request in requests) + max(r.max_tokens for r in requests)
        size = max(self.limits.pool_tokens // longest, 1)
        for start in range(0, len(requests), size):
            self._generate(requests[start : start + size])

    def _generate(self, batch: Sequence[Request]) -> None:
        device, width = self.model.device, max(len(request.prompt) for request in batch)
        ids = torch.tensor([[0] * (width - len(r.prompt)) + r.prompt for r in batch], device=device)
        mask = torch.tensor(
            [[0] * (width - len(r.prompt)) + [1] * len(r.prompt) for r in batch], device=device
        )

        def force_our_pick(_: Tensor, scores: Tensor) -> Tensor:
            live = [i for i, request in enumerate(batch) if not request.finish]
            pick(scores[live], [batch[i] for i in live])
            tokens = torch.tensor([[request.reply.ids[-1]] for request in batch], device=device)
            return torch.full_like(scores, -torch.inf).scatter(1, tokens, 0.0)

        def finished(*_: Any, **__: Any) -> Tensor:
            return torch.tensor([bool(request.finish) for request in batch], device=device)

        settings = GenerationConfig(max_new_tokens=max(r.max_tokens for r in batch), do_sample=False)
        self.model.generate(
            ids,
            attention_mask=mask,
            generation_config=settings,
            logits_processor=[force_our_pick],
            stopping_criteria=[finished],
        )
