"""The decode step as a GPU would run it: padded, replayed from a recording, and on another device."""

import gc
import random
import weakref
from collections import Counter

import pytest
import torch
from common import (
    FAMILIES,
    make_config,
    random_calls,
    save_random_model,
)
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from nanocapo import attention, tree
from nanocapo.chat import ReplyText
from nanocapo.config import Memory
from nanocapo.runtime import LocalModel
from nanocapo.sampler import Request, TreeSampler, as_string, draft, round_up

aten = torch.ops.aten


def tensors(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


class Recording(TorchDispatchMode):
    """What a CUDA graph is: the same operators on the same memory, with no Python between them."""

    def __init__(self):
        super().__init__()
        self.operations = []
        self.replays = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.operations.append((func, args, kwargs or {}, result))
        return result

    def replay(self):
        self.replays += 1
        for func, args, kwargs, recorded in self.operations:
            for old, new in zip(tensors(recorded), tensors(func(*args, **kwargs))):
                if old.data_ptr() != new.data_ptr():  # not a view, and not in place
                    old.copy_(new)


def three_turns(model, stop=()):
    """Rows of unequal prompts, limits and temperatures, of which two start alike."""
    rng = random.Random(0)
    prompts = [[7] * 10 + rng.choices(range(5, 300), k=row) for row in (0, 0, 1, 4, 9)]
    requests = []
    for turn in range(3):
        batch = []
        for row, prompt in enumerate(prompts):
            own = random.Random(f"{turn} {row}")
            limit = (20, 20, 1, 9, 13)[row]
            batch.append(Request(prompt, ReplyText(model.chat), limit, (1.0, 0.7, 0.0)[row % 3], stop, own))
        model.generate(batch)
        prompts = [request.prompt + request.reply.ids + [9, 9] for request in batch]
        requests += batch
    return requests


def assert_alike(found, expected):
    assert [(r.reply.ids, r.finish) for r in found] == [(r.reply.ids, r.finish) for r in expected]
    for ours, theirs in zip(found, expected):
        assert ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-4)


@pytest.mark.parametrize("pool", [4096, 130])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_recorded_step_replayed_on_new_inputs_gives_generates_result(family, pool, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Recording)
    monkeypatch.setattr(torch.cuda, "graph", lambda recording, *_, **__: recording)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", object)
    monkeypatch.setattr(torch.cuda, "Stream", object)
    path = save_random_model(tmp_path, family)
    ours = LocalModel(path, make_config(memory={"pool_tokens": pool}, budget={"context": 100}))
    ours.sampler.cuda_graphs = True
    ours.clear()
    plain = LocalModel(path, make_config(engine="hf"))
    for model in (ours, plain):
        model.chat.end_ids |= set(range(20, 760, 25))
    found = three_turns(ours, stop=["e "])
    assert_alike(found, three_turns(plain, stop=["e "]))
    assert {request.finish for request in found} >= {"eos", "length"}
    assert max(graph.replays for graph, _, _ in ours.sampler.graphs.captured.values()) > 3


class OnAnotherDevice(TorchDispatchMode):
    """The meta device stands in for a GPU: it refuses mixed devices, and counts what crosses to the host."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        self.counts["operators"] += 1
        devices = {tensor.device.type for tensor in tensors(args, kwargs) if tensor.ndim}
        name = func.overloadpacket
        is_copy = name in (aten.to, aten._to_copy)
        if is_copy and args[0].is_meta and torch.device("cpu") in [*args[1:], *kwargs.values()]:
            self.counts["waits"] += 1
            return torch.full(args[0].shape, 5, dtype=args[0].dtype)
        if name in (aten.copy_, aten.index, aten.index_put_) and len(devices) > 1 and args[0].is_meta:
            self.counts["waits"] += 1  # CUDA allows these from the host, and waits for the copy
        else:
            assert len(devices) <= 1, f"{func} mixes devices"
        result = func(*args, **kwargs)  # asking a meta tensor for a value, as `item` does, fails here
        if is_copy and args[0].is_cpu and result.is_meta:
            self.counts["waits"] += 1
        return result


@pytest.fixture
def plain_causal_mask(monkeypatch):
    """torch's own is a tensor subclass, which cannot be made under a dispatch mode."""

    def mask(n, m):
        return torch.ones(n, m, dtype=torch.bool, device="meta").tril(m - n)

    monkeypatch.setattr(attention, "causal_lower_right", mask)


@pytest.mark.usefixtures("plain_causal_mask")
@pytest.mark.parametrize("family", FAMILIES)
def test_the_step_never_waits_and_its_work_on_the_host_ignores_the_context(family, tmp_path, monkeypatch):
    config = make_config(memory={"draft_rows": 0})  # a right guess would save a step
    model = LocalModel(save_random_model(tmp_path, family, num_hidden_layers=1), config)
    model.model.to("meta")
    steps = []
    step = TreeSampler.step

    def counted(*arguments):
        before = device.counts.copy()
        logits = step(*arguments)
        steps.append(device.counts - before)
        return logits

    monkeypatch.setattr(TreeSampler, "step", counted)
    for length in (10, 1000):
        requests = [Request([row] * length, ReplyText(model.chat), 3) for row in range(3)]
        with OnAnotherDevice() as device:
            model.generate(requests)
        assert device.counts["waits"]  # between steps
    assert len(steps) == 4
    assert all(counts == {"operators": steps[0]["operators"]} for counts in steps)


@pytest.mark.usefixtures("plain_causal_mask")
def test_a_training_pass_keeps_its_tensors_on_the_models_device(tmp_path):
    model = LocalModel(save_random_model(tmp_path, num_hidden_layers=1), make_config()).model
    model.to("meta").requires_grad_()
    [pack] = tree.pack_calls(random_calls(random.Random(0), 4), Memory())
    with OnAnotherDevice():
        model(**pack.inputs(model.device, "tree")).logits.sum().backward()
    assert all(parameter.grad.is_meta for parameter in model.parameters())


def test_requests_that_sample_alike_are_computed_once(tmp_path):
    model = LocalModel(save_random_model(tmp_path), make_config())
    requests = [Request([5, 6, 7], ReplyText(model.chat), 4) for _ in range(6)]
    widths = []
    model.model.lm_head.register_forward_hook(lambda _, __, logits: widths.append(logits.shape[1]))
    model.generate(requests)
    assert widths == [1] * 4
    assert len(model.sampler.trie) == 3 + 3


@pytest.mark.parametrize("temperature", [0.0, 0.03])
def test_drafts_save_passes_and_change_no_sample(temperature, tmp_path):
    def play(draft_rows):
        model = LocalModel(path, make_config(memory={"draft_rows": draft_rows}))
        passes = []
        model.model.register_forward_hook(lambda *_: passes.append(1))
        requests = []
        for turn in range(2):  # a random model soon repeats itself
            rngs = [random.Random(f"{turn} {row}") for row in range(3)]
            batch = [Request([5, 6, 7], ReplyText(model.chat), 30, temperature, (), rng) for rng in rngs]
            model.generate(batch)
            requests += batch
        return requests, len(passes), len(model.sampler.trie)

    path = save_random_model(tmp_path)
    plain, plain_passes, plain_nodes = play(0)
    drafted, passes, nodes = play(64)
    assert_alike(drafted, plain)
    assert passes < plain_passes == 60
    assert nodes == plain_nodes  # no wrong guess keeps a slot


def test_a_draft_continues_the_longest_match_and_stops_at_the_limit():
    chat = LocalModel("tiny", make_config()).chat
    request = Request([20, 21, 22, 23, 24, 21, 29], ReplyText(chat), max_tokens=6)
    for token in 20, 21:
        request.push(token, 0.0)
    assert draft(request, "", 2) == [22, 23]
    assert draft(request, "", 7) == [22, 23, 24]
    assert draft(request, as_string([29, 20, 21, 30, 31]), 2) == [30, 31]


def test_a_full_pool_evicts_no_more_than_it_must(tmp_path):
    config = make_config(memory={"pool_tokens": 101}, budget={"context": 100})
    model = LocalModel(save_random_model(tmp_path), config)
    computed = []
    model.model.get_input_embeddings().register_forward_hook(
        lambda _, ids, __: computed.append(ids[0].numel())
    )
    for _ in range(2):
        computed.clear()
        model.generate([Request([row] * 30, ReplyText(model.chat), 1) for row in range(4)])
    assert sum(computed) < 60  # of 120, where the pool lacks only 23 slots


def test_clearing_frees_the_pool_at_once(tmp_path):
    model = LocalModel(save_random_model(tmp_path), make_config())
    gc.disable()
    try:
        model.generate([Request([5, 6, 7], ReplyText(model.chat), 4)])
        keys = weakref.ref(model.sampler.pool.layers[0])
        model.clear()
        assert keys() is None
    finally:
        gc.enable()


def test_padded_sizes():
    assert [round_up(n) for n in (1, 2, 3, 5, 8, 9, 17, 25, 400, 600)] == [
        1,
        2,
        3,
        6,
        8,
        12,
        24,
        32,
        512,
        768,
    ]
