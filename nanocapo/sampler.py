"""Sampling: the `tree` engine, with one KV entry a trie node, and the plain `hf` engine beside it.

Both take every token from `draw`, so a model's own generation config plays no part.
"""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig

from nanocapo import cpu
from nanocapo.attention import KVPool, Layout
from nanocapo.chat import ReplyText
from nanocapo.config import Memory
from nanocapo.model import unscaled_length
from nanocapo.syntaxes import end_of_stop
from nanocapo.tree import Run, Trie, model_inputs

LONGEST_DRAFT = 7
HISTORY = 4096  # tokens of earlier replies that drafts are looked up in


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

    @property
    def position(self) -> int:
        """Of its newest token."""
        return len(self.prompt) + len(self.reply.ids) - 1

    def push(self, token: int, logprob: float) -> None:
        reply = self.reply
        reply.push(token)
        self.logprobs.append(logprob)
        start, _ = reply.spans[-1]
        # Looking for thoughts, in which a stop string does not count, is slow. So look only at a new one.
        new_stops = [stop for stop in self.stop if stop in reply.text[max(start - len(stop), 0) :]]
        if token in reply.chat.end_ids:
            self.finish = "eos"
        elif new_stops and end_of_stop(reply.text, self.stop, reply.open_thought) is not None:
            self.finish = "stop"
        elif len(self.logprobs) >= self.max_tokens:
            self.finish = "length"

    def dictate(self, text: str) -> None:
        """Fill the reply as if `text` had been sampled: the same stop strings and limits end it."""
        chat = self.reply.chat
        if closing := self.reply.open_thought:  # the prompt has opened a thought
            text = text.removeprefix("<think>") if closing in text else closing + text
        for token in [*chat.encode(text), chat.end_of_turn]:
            if not self.finish:
                self.push(token, 0.0)
        self.logprobs.clear()


def draw(logits: Tensor, requests: Sequence[Request]) -> None:
    """Give each request its next token from softmax(logits [B, vocab] / T), by inverting the CDF."""
    settings = [(request.temperature, request.rng.random()) for request in requests]
    temperature, uniform = torch.tensor(settings, device=logits.device).T[..., None]  # [B, 1] each
    greedy = temperature == 0
    logp = (logits.float() / temperature.masked_fill(greedy, 1.0)).log_softmax(-1)
    cdf = logp.exp().cumsum(-1)
    sampled = torch.searchsorted(cdf, uniform * cdf[:, -1:]).clamp(max=cdf.shape[1] - 1)
    tokens = torch.where(greedy, logp.argmax(-1, keepdim=True), sampled)
    logprobs = logp.gather(1, tokens)
    for request, [token], [logprob] in zip(requests, tokens.tolist(), logprobs.tolist()):
        request.push(token, logprob)


def draft(request: Request, history: str, length: int) -> list[int]:
    """A guess at its next tokens: what followed, the last time that its latest few were seen.

    An agent's reply is mostly syntax, and names copied from its prompt.
    """
    length = min(length, request.max_tokens - len(request.reply.ids) - 1)
    if length > 0:
        seen = history + as_string(request.prompt + request.reply.ids)
        for size in (4, 3, 2, 1):
            if (start := seen.rfind(seen[-size:], 0, -1)) >= 0:
                return list(map(ord, seen[start + size : start + size + length]))
    return []


def as_string(ids: list[int]) -> str:
    """A character a token, since a string can be searched quickly."""
    return "".join(map(chr, ids))


class TreeSampler:
    """A trie node's number is its slot in the KV pool, so a prefix is computed once for all who share it."""

    def __init__(self, model: Any, limits: Memory, cuda_graphs: bool = False) -> None:
        self.model = model
        self.limits = limits
        self.cuda_graphs = cuda_graphs and model.device.type == "cuda"
        self.clear()

    def clear(self) -> None:
        """Forget the cache, which new weights make wrong, and free its memory for the update."""
        self.trie = Trie()
        self.history = ""  # the latest replies, for drafts. A resumed run has none, so no step may keep any
        self.pool = KVPool(self.limits.pool_tokens)
        self.packed: dict[Any, Any] | None = None
        self.graphs = Graphs() if self.cuda_graphs else None

    @torch.inference_mode()
    def generate(self, requests: Sequence[Request]) -> None:
        if self.packed is None:
            self.packed = cpu.pack_linears(self.model)
        try:
            with cpu.using(self.packed):
                for batch, slots in self.batches(requests):
                    cached = self.cached_nodes(batch)
                    room = self.pool.slots - (slots - len(cached))  # for the nodes that are there now
                    if len(self.trie) > room:
                        self.trie.keep(self.cached_nodes(requests))  # evict all that no request uses,
                        self.trie.keep(cached, room)  # then as little as will do of the other batches'
                    self.decode(batch, self.prefill(batch))
        except BaseException:  # such as Ctrl-C; the trie may now hold nodes whose keys were never written
            self.clear()
            raise

    def cached_nodes(self, requests: Sequence[Request]) -> set[int]:
        return {node for request in requests for node in self.trie.match(request.prompt)}

    def batches(self, requests: Sequence[Request]) -> Iterator[tuple[list[Request], int]]:
        """Batches that fit the caps even if every reply runs its full length, and the slots of each."""
        batch: list[Request] = []
        prompts = Trie()
        slots = longest = 0
        # Sorted, a prompt comes before those that extend it and next to those that share most with it.
        for request in sorted(requests, key=lambda request: request.prompt):
            length = len(request.prompt) + request.max_tokens
            new_slots = length - len(prompts.match(request.prompt))
            keys = max(longest, length) * (len(batch) + 1)
            if batch and (slots + new_slots > self.pool.slots or keys > self.limits.decode_keys):
                yield batch, slots
                batch, prompts = [], Trie()
                slots = longest = 0
            _, new = prompts.insert(request.prompt)
            slots += new + request.max_tokens
            longest = max(longest, length)
            batch.append(request)
        yield batch, slots

    def prefill(self, batch: Sequence[Request]) -> list[list[int]]:
        """Compute the prompts' uncached tokens, and draw each reply's first. It gives the prompts' paths."""
        paths = []
        row_of: dict[int, int] = {}  # a prompt's last node -> its row of logits
        passes: list[list[Run]] = []
        room = 0
        for request in batch:
            path, new = self.trie.insert(request.prompt)
            paths.append(path)
            if path[-1] in row_of:
                continue
            row_of[path[-1]] = len(row_of)
            count = max(new, 1)  # logits are not cached, so the last token is always computed
            if count > room:
                passes.append([])
                room = self.limits.pack_nodes
            passes[-1].append(Run(request.prompt[-count:], path))
            room -= count

        logits = []
        for runs in passes:
            inputs = model_inputs(runs, self.model.device, self.pool)
            last_tokens = inputs["layout"].offsets[0, 1:].long() - 1
            logits.append(self.model(**inputs, logits_to_keep=last_tokens).logits[0])
        own_rows = [row_of[path[-1]] for path in paths]
        draw(torch.cat(logits)[own_rows], batch)
        return paths

    def decode(self, batch: Sequence[Request], paths: list[list[int]]) -> None:
        """Each pass computes every unfinished request's newest token, and a draft of the tokens after it.

        Tokens are still drawn one by one, so a draft changes no sample: where it was right, the next
        logits are already there. A node is one row, however many requests sampled or guessed it.
        """
        longest = max(len(request.prompt) + request.max_tokens for request in batch)
        table = np.empty((len(batch), round_up(longest)), np.int64)  # each request's path
        for row, path in zip(table, paths):
            row[:] = path[0]  # padding must be a slot that was written: another may hold NaN
            row[: len(path)] = path
        most_rows = min(self.limits.draft_rows, self.limits.decode_keys // longest)

        while live := [index for index, request in enumerate(batch) if not request.finish]:
            rows: list[tuple[int, int, int]] = []  # (request, token, position)
            row_of: dict[int, int] = {}  # node -> row
            unconfirmed: dict[int, tuple[int, int]] = {}  # new nodes, each with its edge, until sampled
            draft_length = min(most_rows // len(live) - 1, LONGEST_DRAFT)
            for index in live:
                request = batch[index]
                tokens = [request.reply.ids[-1], *draft(request, self.history, draft_length)]
                for position, token in enumerate(tokens, request.position):
                    edge = int(table[index, position - 1]), token
                    is_new = edge not in self.trie.child
                    node = table[index, position] = self.trie.add(*edge)
                    if is_new:
                        unconfirmed[node] = edge
                    if node not in row_of:
                        row_of[node] = len(rows)
                        rows.append((index, token, position))

            width = 1 + max(position for _, _, position in rows)
            if self.graphs:  # each shape needs a graph, so pad to a few
                rows += rows[-1:] * (round_up(len(rows)) - len(rows))
                width = round_up(width)
            indices, ids, positions = np.array(rows).T
            arrays = ids, positions, table[indices, :width]
            inputs = [torch.tensor(array, device=self.model.device) for array in arrays]
            logits = self.graphs.run(self.step, inputs) if self.graphs else self.step(*inputs)

            drawing = live
            while drawing:  # for as long as a request's newest token is one that was just computed
                own_rows = {}
                for index in drawing:
                    request = batch[index]
                    edge = int(table[index, request.position - 1]), request.reply.ids[-1]
                    if not request.finish and self.trie.child.get(edge) in row_of:
                        node = table[index, request.position] = self.trie.child[edge]
                        unconfirmed.pop(node, None)
                        own_rows[index] = row_of[node]
                if drawing := list(own_rows):
                    draw(logits[list(own_rows.values())], [batch[index] for index in drawing])
            for edge in unconfirmed.values():  # wrong guesses
                self.trie.remove(edge)

        for request in batch:
            self.history = self.history[-HISTORY:] + as_string(request.prompt[-2:] + request.reply.ids)

    def step(self, tokens: Tensor, positions: Tensor, paths: Tensor) -> Tensor:
        """Logits [B, vocab] after `tokens` [B], whose paths [B, L] are real up to their positions [B].

        Its work depends on the shapes alone and it never waits for the device, so CUDA can capture it.
        """
        width = paths.shape[1]
        nodes = paths.gather(1, positions[:, None])[:, 0]
        visible = torch.arange(width, device=paths.device) <= positions[:, None]
        layout = Layout(paths, [], [width], nodes, self.pool, visible)
        output = self.model(tokens[None], position_ids=positions[None], layout=layout, use_cache=False)
        return output.logits[0]


def round_up(count: int) -> int:
    """To the next of 1, 2, 3, 4, 6, 8, 12, 16, 24, ..."""
    stride = max(2 ** (count.bit_length() - 2), 1)
    return math.ceil(count / stride) * stride


class Graphs:
    """The decode step as a CUDA graph for each shape: one call then launches its thousands of kernels."""

    def __init__(self) -> None:
        self.captured: dict[torch.Size, tuple[torch.cuda.CUDAGraph, list[Tensor], Tensor]] = {}
        self.memory = torch.cuda.graph_pool_handle()  # shared, as each result is read before the next replay
        # Graphs captured on one stream share cuBLAS's workspace, which lies in the memory of the first. On
        # torch's own stream, another sampler would free it under ours (pytorch/pytorch#193402).
        self.stream = torch.cuda.Stream()

    def run(self, step: Callable[..., Tensor], inputs: list[Tensor]) -> Tensor:
        shape = inputs[-1].shape
        if shape not in self.captured:
            step(*inputs)  # a capture needs every kernel loaded
            graph = torch.cuda.CUDAGraph()
            # NCCL's threads may use CUDA meanwhile.
            with torch.cuda.graph(graph, self.memory, self.stream, capture_error_mode="thread_local"):
                self.captured[shape] = graph, inputs, step(*inputs)
        graph, buffers, logits = self.captured[shape]
        for buffer, values in zip(buffers, inputs):
            buffer.copy_(values)
        graph.replay()
        return logits


class HFSampler:
    """`model.generate` with its own KV cache, started afresh for each batch. It runs any causal LM."""

    def __init__(self, model: Any, limits: Memory) -> None:
        self.model = model
        self.limits = limits
        model.generation_config = GenerationConfig()  # or its penalties would act before `draw` does

    def clear(self) -> None:
        """It keeps nothing between calls."""

    def generate(self, requests: Sequence[Request]) -> None:
        longest = max(len(request.prompt) for request in requests)
        longest += max(request.max_tokens for request in requests)
        size = max(self.limits.pool_tokens // longest, 1)
        if longest > unscaled_length(self.model.config):  # a long row would rescale the others' positions
            size = 1
        for start in range(0, len(requests), size):
            self.generate_batch(requests[start : start + size])

    def generate_batch(self, batch: Sequence[Request]) -> None:
        device = self.model.device
        width = max(len(request.prompt) for request in batch)
        ids = torch.zeros(len(batch), width, dtype=torch.long)
        mask = torch.zeros_like(ids)
        for row, request in enumerate(batch):  # padded on the left
            ids[row, -len(request.prompt) :] = torch.tensor(request.prompt)
            mask[row, -len(request.prompt) :] = 1

        def force_our_draw(_: Tensor, scores: Tensor) -> Tensor:
            live = [i for i, request in enumerate(batch) if not request.finish]
            draw(scores[live], [batch[i] for i in live])
            tokens = torch.tensor([[request.reply.ids[-1]] for request in batch], device=device)
            return torch.full_like(scores, -torch.inf).scatter(1, tokens, 0.0)

        def finished(*_: Any, **__: Any) -> Tensor:
            return torch.tensor([bool(request.finish) for request in batch], device=device)

        settings = GenerationConfig(max_new_tokens=max(r.max_tokens for r in batch), do_sample=False)
        self.model.generate(
            ids.to(device),
            attention_mask=mask.to(device),
            generation_config=settings,
            logits_processor=[force_our_draw],
            stopping_criteria=[finished],
        )
