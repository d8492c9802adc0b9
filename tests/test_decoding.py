"""The decode step as a GPU would run it: in rounds, replayed from a recording, and on another device."""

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

from nanocapo import tree
from nanocapo.chat import ReplyText
from nanocapo.config import Memory
from nanocapo.engine import _kernels
from nanocapo.engine._decoding import COARSE, FINE, Step
from nanocapo.engine._graphs import Graphs
from nanocapo.runtime import LocalModel
from nanocapo.sampler import Request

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


class RecordedGraphs(Graphs):
    def __init__(self):
        super().__init__()
        self.recordings = []

    def _record(self, step):
        with Recording() as recording:
            step.advance()
        self.recordings.append(recording)
        return recording.replay


def in_rounds(path, graphs=None, **settings):
    model = LocalModel(path, make_config(**settings))
    model.sampler._buckets = COARSE
    model.sampler._graphs = graphs
    return model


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
def test_what_a_round_overshoots_is_cut_and_never_cached(pool, tmp_path):
    path = save_random_model(tmp_path)
    ours = in_rounds(path, memory={"pool_tokens": pool}, budget={"context": 100})
    plain = LocalModel(path, make_config(engine="hf"))
    for model in (ours, plain):
        model.chat.end_ids |= set(range(20, 760, 25))
    found = three_turns(ours, stop=["e "])
    assert_alike(found, three_turns(plain, stop=["e "]))
    assert {request.finish for request in found} == {"eos", "stop", "length"}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_recorded_step_replayed_on_new_inputs_gives_the_eager_result(family, tmp_path, monkeypatch):
    path = save_random_model(tmp_path, family)
    expected = three_turns(LocalModel(path, make_config(engine="hf")))
    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)  # the kernels that CUDA uses
    graphs = RecordedGraphs()
    assert_alike(three_turns(in_rounds(path, graphs)), expected)
    assert not graphs.failed
    assert max(recording.replays for recording in graphs.recordings) > 2 * COARSE.round  # several loads


@pytest.mark.parametrize("fault", ["cannot be captured", "replays something else"])
def test_a_graph_that_fails_its_check_falls_back_with_one_message(fault, tmp_path, capsys):
    class Faulty(Graphs):
        def _record(self, step):
            step.advance()
            if fault == "cannot be captured":
                raise RuntimeError("operation not permitted when stream is capturing")
            return lambda: None

    path = save_random_model(tmp_path)
    assert_alike(three_turns(in_rounds(path, Faulty())), three_turns(LocalModel(path, make_config())))
    assert capsys.readouterr().err.count("decoding without CUDA graphs") == 1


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

    monkeypatch.setattr(_kernels, "causal_lower_right", mask)


@pytest.mark.usefixtures("plain_causal_mask")
@pytest.mark.parametrize("family", FAMILIES)
def test_the_step_never_waits_and_its_work_on_the_host_ignores_the_context(family, tmp_path, monkeypatch):
    model = LocalModel(save_random_model(tmp_path, family, num_hidden_layers=1), make_config())
    model.model.to("meta")
    steps = []
    advance = Step.advance

    def counted(step):
        before = device.counts.copy()
        advance(step)
        steps.append(device.counts - before)

    monkeypatch.setattr(Step, "advance", counted)
    for length in (10, 1000):
        requests = [Request([row] * length, ReplyText(model.chat), 3) for row in range(3)]
        with OnAnotherDevice() as device:
            model.generate(requests)
        assert device.counts["waits"]  # between rounds
    assert len(steps) == 2 * COARSE.round
    assert all(counts == {"operators": steps[0]["operators"]} for counts in steps)


@pytest.mark.usefixtures("plain_causal_mask")
def test_a_training_pass_keeps_its_tensors_on_the_models_device(tmp_path):
    model = LocalModel(save_random_model(tmp_path, num_hidden_layers=1), make_config()).model
    model.to("meta").requires_grad_()
    [pack] = tree.pack_calls(random_calls(random.Random(0), 4), Memory())
    with OnAnotherDevice():
        model(**pack.inputs(model.device, "tree")).logits.sum().backward()
    assert all(parameter.grad.is_meta for parameter in model.parameters())


def test_requests_that_sample_alike_are_computed_once_on_a_cpu(tmp_path):
    model = LocalModel(save_random_model(tmp_path), make_config())
    requests = [Request([5, 6, 7], ReplyText(model.chat), 4) for _ in range(6)]
    model.generate(requests)
    assert {(shape.rows, shape.draws) for shape in model.sampler._steps} == {(1, 6)}
    assert len(model.sampler.trie) == 3 + 3


def test_clearing_frees_the_pool_at_once(tmp_path):
    model = LocalModel(save_random_model(tmp_path), make_config())
    gc.disable()
    try:
        model.generate([Request([5, 6, 7], ReplyText(model.chat), 4)])
        keys = weakref.ref(model.sampler.pool[0])
        model.clear()
        assert keys() is None
    finally:
        gc.enable()


def test_buckets():
    assert [COARSE.rows(n) for n in (1, 3, 8, 9, 100)] == [1, 4, 8, 16, 128]
    assert [COARSE.width(n) for n in (1, 17, 25, 400, 600)] == [16, 24, 32, 512, 768]
    assert [FINE.rows(n) for n in (7, 15, 17, 96, 100)] == [7, 15, 18, 96, 104]
