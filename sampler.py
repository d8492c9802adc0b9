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

from support._reasoning import end_of_stop
from support.config import Memory
from support.model.chat import ReplyText
from support.model.cpu import forwarding, packed_linears
from support.model.loading import kv_shape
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
    """Give each request its next token, from logits [B, vocab], by inverting the CDF at one uniform draw."""
    settings = []
    for request in requests:
        settings.append((request.temperature or 1.0, request.rng.random(), request.temperature == 0))
    temperature, uniform, greedy = torch.tensor(settings, device=logits.device).T[..., None]  # each [B, 1]
    logp = (logits.float() / temperature).log_softmax(-1)
    cdf = logp.exp().cumsum(-1)
    tokens = torch.searchsorted(cdf, uniform * cdf[:, -1:]).clamp(max=cdf.shape[1] - 1)
    if greedy.any():
        tokens = torch.where(greedy.bool(), logp.argmax(-1, keepdim=True), tokens)
    logprobs = logp.gather(1, tokens)
    for request, [token], [logprob] in zip(requests, tokens.tolist(), logprobs.tolist()):
        request.push(token, logprob)


def new_pool(model: Any, slots: int) -> dict[int, Tensor]:
    """Layer -> room for keys and values [2, slots, Hkv, d]."""
    shape = (2, slots, *kv_shape(model.config))
    pool = {}
    for layer in range(model.config.get_text_config().num_hidden_layers):
        pool[layer] = torch.empty(shape, dtype=model.dtype, device=model.device)
    return pool


class TreeSampler:
    """A trie node's number is its slot in the KV pool, so a prefix is computed once for all who share it."""

    def __init__(self, model: Any, limits: Memory) -> None:
        self.model = model
        self.limits = limits
        self.clear()

    def clear(self) -> None:
        """Forget the cache, and free its memory for the update. New weights make it wrong."""
        self.trie = Trie()
        self.pool: dict[int, Tensor] = {}
        self.linears: dict[Any, Any] = {}

    @torch.inference_mode()
    def generate(self, requests: Sequence[Request]) -> None:
        if not self.pool:
            self.pool = new_pool(self.model, 0)
            self.linears = packed_linears(self.model)
        with forwarding(self.linears):
            # Sorted, a prompt comes before those that extend it and next to those that share most with it.
            for batch in self._batches(sorted(requests, key=lambda request: request.prompt)):
                self._make_room(batch)
                paths, logits = self._prefill(batch)
                self._decode(batch, paths, logits)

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
        """If the batch might not fit, evict all that it does not use. The pool grows only as it must."""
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

        slots = len(self.trie) + needed
        for layer, old in self.pool.items():
            if slots > old.shape[1]:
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

    def _decode(self, batch: Sequence[Request], paths: list[list[int]], logits: Tensor) -> None:
        while True:
            pick(logits, batch)
            paths = [path for request, path in zip(batch, paths) if not request.finish]
            batch = [request for request in batch if not request.finish]
            if not batch:
                return
            runs: list[Run] = []
            row_of: dict[int, int] = {}  # requests that have sampled alike so far stand on one node
            for request, path in zip(batch, paths):
                token = request.reply.ids[-1]
                node = self.trie.add(path[-1], token)
                path.append(node)
                if node not in row_of:
                    row_of[node] = len(runs)
                    runs.append(Run([token], path))
            rows = [row_of[path[-1]] for path in paths]
            logits = self._forward(runs)[rows]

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
