"""The faster modules, packed weights and joined attention, each against the stock computation."""

import functools
import random
from types import SimpleNamespace

import pytest
import torch
from common import (
    gradients,
    make_call,
    make_config,
    random_calls,
    relative_error,
    save_random_model,
    stock_logprobs,
    stock_model,
)

from nanocapo import cpu, tree
from nanocapo import model as loading
from nanocapo.chat import ReplyText
from nanocapo.config import Memory
from nanocapo.engine import _blocks, _swaps
from nanocapo.runtime import LocalModel
from nanocapo.sampler import Request


@pytest.fixture(autouse=True)
def as_for_a_large_model(monkeypatch):
    monkeypatch.setattr(cpu, "_SMALLEST_PACKED", 0)
    monkeypatch.setattr(cpu, "_packing_works", functools.cache(cpu._packing_works.__wrapped__))
    monkeypatch.setattr(_swaps, "_verdicts", {})


def sampling_gap(model):
    requests = [Request([7, 8, last], ReplyText(model.chat), 5) for last in (9, 10)]
    model.generate(requests)
    gaps = []
    for request in requests:
        expected = stock_logprobs(stock_model(model.path), make_call(request.prompt, request.reply.ids))
        gaps.append((torch.tensor(request.logprobs) - expected).abs().max())
    return max(gaps)


@pytest.mark.parametrize("family", _swaps._FAMILIES)
def test_swapped_modules_give_the_stock_log_probs_and_gradients(family, tmp_path):
    path = save_random_model(tmp_path, family, sliding_window=None, attention_bias=True, mlp_bias=True)
    varied = stock_model(path)
    for parameter in varied.parameters():  # biases start at 0 and norms at 1
        parameter.data += torch.rand_like(parameter) * (parameter.ndim == 1) / 2
    varied.save_pretrained(path)
    calls = random_calls(random.Random(0), 10)
    [pack] = tree.pack_calls(calls, Memory())
    ours, stock = loading.load_model(path, "tree", torch.float32), stock_model(path)
    forwards = _swaps.for_training(ours)
    assert ours.model.layers[0].self_attn in forwards
    with cpu.forwarding(forwards):
        found, _ = tree.token_logprobs(ours, pack, "tree")
    expected = torch.cat([stock_logprobs(stock, calls[index]) for index in pack.members])
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)
    assert relative_error(gradients(ours, found.sum()), gradients(stock, expected.sum())) < 1e-5

    sampling = LocalModel(path, make_config(precision="fp32"))
    assert sampling_gap(sampling) < 1e-4
    assert sampling.model.model.layers[0].self_attn in sampling.sampler.linears


def test_a_family_whose_modules_differ_fails_the_parity_check(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(_swaps, "_FAMILIES", ("cohere",))  # it rotates neighbouring pairs, not halves
    model = loading.load_model(save_random_model(tmp_path, "cohere"), "tree", torch.float32)
    assert _swaps.for_training(model) == {}
    assert "failed their parity check" in capsys.readouterr().err


@pytest.mark.parametrize("fault", ["gone", "changed"])
def test_bf16_sampling_survives_a_change_to_torchs_private_operators(fault, tmp_path, monkeypatch):
    def operator(x, weight, *_):
        if fault == "gone":
            raise AttributeError("no such operator")
        return x.new_zeros(*x.shape[:-1], weight.shape[0])

    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", SimpleNamespace(default=operator))
    model = LocalModel(save_random_model(tmp_path), make_config(precision="bf16"))
    assert cpu.packed_linears(model.model) == {}
    assert sampling_gap(model) < 0.15


@pytest.mark.parametrize("fixed_cost", [0, 60, 10**6])
def test_blocks_attend_as_each_query_alone_would(fixed_cost, monkeypatch):
    monkeypatch.setattr(_blocks, "_FIXED_COST", fixed_cost)
    [pack] = tree.pack_calls(random_calls(random.Random(2), 14), Memory())
    counts = [len(run.tokens) for run in pack.runs]
    blocks = _blocks.Blocks(counts, [run.path for run in pack.runs], torch.float64)
    assert (len(blocks.queries) == 1) == (fixed_cost == 10**6)

    torch.manual_seed(0)
    q, k, v = [
        torch.randn(sum(counts), heads, 4, dtype=torch.float64, requires_grad=True) for heads in (6, 2, 2)
    ]
    rows = []
    for run in pack.runs:
        for depth in range(len(run.path) - len(run.tokens), len(run.path)):
            seen = run.path[: depth + 1]
            scores = torch.einsum("hd,khd->hk", q[seen[-1]], k[seen].repeat_interleave(3, 1)) / 2
            rows.append(torch.einsum("hk,khd->hd", scores.softmax(-1), v[seen].repeat_interleave(3, 1)))
    found, expected = blocks.attend(q, k, v, 0.5), torch.stack(rows)
    torch.testing.assert_close(found, expected)
    direction = torch.randn_like(found)
    found_gradients = torch.autograd.grad(found, (q, k, v), direction)
    torch.testing.assert_close(found_gradients, torch.autograd.grad(expected, (q, k, v), direction))
