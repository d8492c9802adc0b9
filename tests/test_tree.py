"""The trie against separate sequences through stock attention."""

import inspect
import random
import sys
from types import SimpleNamespace

import pytest
import torch
from common import (
    FAMILIES,
    gradients,
    make_call,
    random_calls,
    relative_error,
    save_random_model,
    stock_logprobs,
    stock_model,
)
from torch.profiler import profile

from nanocapo import attention, tree
from nanocapo import model as loading
from nanocapo.config import Memory
from nanocapo.errors import UserError

SMALL_PACKS = Memory(pack_nodes=25, pack_positions=12, pack_keys=60)


def compare(path, calls, limits, engine="tree"):
    ours, stock = loading.load_model(path, engine, torch.float32), stock_model(path)
    found = {}
    for pack in tree.pack_calls(calls, limits, engine):
        logprobs, _ = tree.token_logprobs(ours, pack, engine, temperature=0.7)
        found |= zip(pack.members, logprobs.split([len(calls[i].sampled_ids) for i in pack.members]))
    found = [found[i] for i in range(len(calls))]
    expected = [stock_logprobs(stock, call, 0.7) for call in calls]
    torch.testing.assert_close(torch.cat(found), torch.cat(expected), atol=1e-5, rtol=0)

    def gradient(model, logprobs):
        return gradients(model, sum(call.advantage * x.sum() for call, x in zip(calls, logprobs)))

    assert relative_error(gradient(ours, found), gradient(stock, expected)) < 1e-5


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("family", FAMILIES)
def test_log_probs_and_gradients_equal_separate_sequences(family, seed, tmp_path):
    calls = random_calls(random.Random(seed), 14)
    compare(save_random_model(tmp_path, family, seed), calls, SMALL_PACKS if seed % 2 else Memory())


@pytest.mark.parametrize("family", [family for family in loading.TREE_FAMILIES if family not in FAMILIES])
def test_every_family_that_auto_gives_the_tree_engine(family, tmp_path):
    path = save_random_model(tmp_path, family, sliding_window=None)
    assert loading.choose_engine(path, "auto")[0] == "tree"
    compare(path, random_calls(random.Random(0), 10), Memory())


def test_a_sliding_window_gets_the_hf_engine(tmp_path):
    path = save_random_model(tmp_path, "mistral", sliding_window=4)
    assert loading.choose_engine(path, "auto") == ("hf", "it has sliding-window or recurrent layers")
    with pytest.raises(UserError, match="set engine=hf"):
        loading.choose_engine(path, "tree")
    compare(path, random_calls(random.Random(0), 10), Memory(), engine="hf")


@pytest.mark.parametrize("family", FAMILIES)
def test_bf16_errs_no_more_than_the_stock_model_does(family, tmp_path):
    path, calls = save_random_model(tmp_path, family), random_calls(random.Random(3), 14)
    (pack,) = tree.pack_calls(calls, Memory())

    def results(model, logprobs=None):
        if logprobs is None:
            logprobs = torch.cat([stock_logprobs(model, calls[i]) for i in pack.members])
        return {"logprobs": logprobs}, gradients(model, logprobs.sum())

    model = loading.load_model(path, "tree", torch.bfloat16)
    ours = results(model, tree.token_logprobs(model, pack, "tree")[0])
    for found, stock, exact in zip(ours, results(stock_model(path).bfloat16()), results(stock_model(path))):
        assert relative_error(found, exact) < 2 * relative_error(stock, exact) < 0.2


def varlen_by_hand(q, k, v, starts_q, starts_k, longest_q, longest_k, scale):
    """Both kernels' contract: int32 offsets, and a causal mask aligned at the bottom right."""
    assert starts_q.dtype == starts_k.dtype == torch.int32 and q.shape[1] == k.shape[1]
    assert (starts_q.diff().max(), starts_k.diff().max()) == (longest_q, longest_k)
    rows = []
    for q0, q1, k0, k1 in zip(starts_q, starts_q[1:], starts_k, starts_k[1:]):
        for i in range(q0, q1):
            seen = slice(k0, k1 - (q1 - 1 - i))
            scores = torch.einsum("hd,khd->hk", q[i], k[seen]) * scale
            rows.append(torch.einsum("hk,khd->hd", scores.softmax(-1), v[seen]))
    return torch.stack(rows)


@pytest.mark.parametrize("installed", ["flash-attn 2", "flash-attn-4", "neither"])
def test_flash_attn_2_is_used_or_else_torchs_kernel(installed, tmp_path, monkeypatch):
    used = []

    def flash_attn(q, k, v, *sizes, softmax_scale, causal):
        assert causal
        used.append("flash-attn 2")
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        return varlen_by_hand(q, k, v, *sizes, softmax_scale)

    signature = inspect.signature(attention.varlen.varlen_attn)

    def torchs(*arguments, **options):
        signature.bind(*arguments, **options)
        assert options["window_size"] == (-1, 0)
        used.append("torch")
        return varlen_by_hand(*arguments, options["scale"])

    packages = {"flash-attn 2": SimpleNamespace(flash_attn_varlen_func=flash_attn), "neither": None}
    monkeypatch.setitem(sys.modules, "flash_attn", packages.get(installed, SimpleNamespace(cute=None)))
    monkeypatch.setattr(attention.varlen, "varlen_attn", torchs)
    monkeypatch.setattr(attention, "flash_attn_2", attention.flash_attn_2.__wrapped__)
    monkeypatch.setattr(attention, "has_flash", lambda q: True)
    compare(save_random_model(tmp_path), random_calls(random.Random(2), 8), Memory())
    assert used == ["flash-attn 2" if installed == "flash-attn 2" else "torch"] * 3  # one call a layer


@pytest.mark.parametrize("seed", range(20))
def test_packs_hold_each_call_once_and_keep_their_caps(seed):
    calls = random_calls(random.Random(seed), 30)
    packs = tree.pack_calls(calls, SMALL_PACKS)
    assert sorted(i for pack in packs for i in pack.members) == list(range(30))
    for pack in packs:
        sequences = [calls[i].prompt_ids + calls[i].sampled_ids for i in pack.members]
        assert len(pack.trie) == len({tuple(s[:n]) for s in sequences for n in range(1, len(s))})
        assert len(pack.members) == 1 or len(set(pack.predictors)) <= 12
        if len(pack.trie) >= max(map(len, sequences)):  # more nodes than its longest call alone
            assert len(pack.trie) <= 25
            assert sum(len(run.path) for run in pack.runs) <= 60


def test_calls_that_belong_together_are_never_parted():
    calls = [make_call([n] * 20, [1]) for n in range(4)]
    assert [p.members for p in tree.pack_calls(calls, SMALL_PACKS, together=[0, 1, 0, 1])] == [[0, 2], [1, 3]]


@pytest.mark.parametrize(("cap", "needed"), [("pack_nodes", 14), ("pack_positions", 5), ("pack_keys", 23)])
def test_an_episode_joins_a_pack_only_if_all_of_its_calls_fit(cap, needed):
    # Contexts of 4, 6 and 13 tokens. They make 4, 3 and 7 nodes, and predict 1, 2 and 2 tokens.
    first = make_call([1, 2, 3, 4], [9])
    opening = make_call([1, 2, 3, 5, 6], [7, 8])
    closing = make_call([1, 2, 3, 5, 6, 7, 8, 4, 4, 4, 4, 4], [7, 8])

    def members(limit):
        packs = tree.pack_calls([first, opening, closing], Memory(**{cap: limit}), together=[0, 1, 1])
        return [pack.members for pack in packs]

    assert members(needed) == [[0, 1, 2]]
    assert members(needed - 1) == [[0], [1, 2]]


def test_the_hf_engine_never_joins_branches_into_one_sequence():
    calls = [make_call([1, 2, 3], [7, 7]), make_call([1, 4, 5], [7, 7])]
    with pytest.raises(UserError, match="an episode that branches"):
        tree.pack_calls(calls, Memory(), "hf", together=[0, 0])


def test_a_model_or_pack_of_the_other_engine_is_refused(tmp_path):
    path = save_random_model(tmp_path)
    [pack] = tree.pack_calls([make_call([1, 2, 3], [7, 7]), make_call([1, 4, 5], [7, 7])], Memory())
    with pytest.raises(UserError, match="attn_implementation='tree'"):
        tree.token_logprobs(stock_model(path), pack, "tree")
    with pytest.raises(UserError, match="this pack branches"):
        tree.token_logprobs(stock_model(path), pack, "hf")


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("decoding", [False, True])
def test_an_offset_in_every_score_changes_nothing_in_bf16(decoding, autocast):
    """As Qwen2's biases give. A softmax ignores it, unless the scores are rounded first."""
    runs = [tree.Run([0] * 20, list(range(20))), tree.Run([0] * 10, [*range(15), *range(20, 30)])]
    layout = tree.model_inputs(runs, torch.device("cpu"))["layout"]
    if decoding:
        nodes = torch.arange(30)
        layout = attention.Layout(nodes.repeat(30, 1), [], [30], nodes, visible=nodes <= nodes[:, None])
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 1, 2, 30, 24).bfloat16()
    q[..., 0] = 0
    expected, _ = attention.tree_attention(None, q.float(), k.float(), v.float(), None, layout=layout)

    q[..., 0] = 30
    k[..., 0] = 120
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        found, _ = attention.tree_attention(None, q, k, v, None, layout=layout)
    torch.testing.assert_close(found.float(), expected, atol=0.03, rtol=0)


def test_a_shared_keys_gradient_is_summed_in_fp32():
    """A CPU sums it exactly either way, so this looks at what a GPU would be asked to do."""
    q, k, v = torch.zeros(3, 1, 1, 101, 4, dtype=torch.bfloat16)
    runs = [tree.Run([0], [0]), *(tree.Run([0], [0, node]) for node in range(1, 101))]
    layout = tree.model_inputs(runs, torch.device("cpu"))["layout"]
    out, _ = attention.tree_attention(None, q, k, v.requires_grad_(), None, layout=layout)
    with profile(record_shapes=True) as trace:
        out.sum().backward()
    [addition] = [event for event in trace.events() if event.name == "aten::index_add_"]
    assert addition.input_dtypes[0] == "float"
    assert v.grad[0, 0, :2, 0].tolist() == [51, 0.5]  # 1 + 100 / 2


def test_turns_that_extend_each_other_are_one_run_even_past_the_cap():
    history = list(range(5, 65))
    calls = [make_call(history[:n], history[n : n + 5]) for n in (15, 35, 55)]
    [pack] = tree.pack_calls(calls, Memory(pack_nodes=16))
    assert [list(run.tokens) for run in pack.runs] == [history[:-1]]
    assert pack.predictors == [*range(14, 19), *range(34, 39), *range(54, 59)]
