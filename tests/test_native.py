"""The C kernels, each against PyTorch in float64, and the sampler with and without them."""

import functools
import random
import shutil
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from common import make_call, make_config, save_random_model, stock_logprobs, stock_model
from transformers.models.llama.modeling_llama import rotate_half

from runtime import LocalModel
from sampler import Request
from support.model import _decoding, _native, _swaps, cpu
from support.model._kernels import Rectangle
from support.model.chat import ReplyText

pytestmark = pytest.mark.skipif(not _native._compiler(), reason="the kernels need glibc and a C compiler")

HEAD_DIM, HEADS, KV_HEADS = 24, 6, 2  # a head is no whole number of vectors
# Arithmetic is in fp32, so a result is off by the rounding to its dtype.
TOLERANCES = {torch.float32: {"rtol": 1e-5, "atol": 1e-5}, torch.bfloat16: {"rtol": 2**-8, "atol": 1e-5}}


@pytest.fixture(params=TOLERANCES, ids=str)
def kernels(request):
    torch.manual_seed(0)
    return _native.build(request.param, HEAD_DIM, HEADS, KV_HEADS)


def assert_close(found, expected):
    torch.testing.assert_close(found.double(), expected, **TOLERANCES[found.dtype])


def test_rms_norm(kernels):
    x = torch.randn(1, 5, 3, 37).to(kernels.dtype)[:, :, :2]  # as Qwen3's heads are cut from a projection
    weight = torch.randn(37).to(kernels.dtype)
    assert_close(kernels.rms_norm(weight, 0.1, x), F.rms_norm(x.double(), [37], weight.double(), eps=0.1))


def test_swiglu(kernels):
    gate_up = torch.randn(1, 5, 2 * 37).to(kernels.dtype)
    gate_up[0, 0, :2] = torch.tensor([-200, 200])
    gate, up = gate_up.double().chunk(2, dim=-1)
    assert_close(kernels.swiglu(gate_up), F.silu(gate) * up)


@pytest.mark.parametrize("scale", [0.2, 8.0])  # with the second, one key takes nearly all the weight
def test_decode_rotates_stores_and_attends_along_each_path(kernels, scale):
    depths = [1, 2, 63, 64, 65, 200]  # around the ends of the kernel's blocks
    rows = len(depths)
    pool = torch.randn(2, 300 + rows, KV_HEADS, HEAD_DIM).to(kernels.dtype)
    pool[:, 299:] = torch.nan  # never written
    new_nodes = torch.arange(300, 300 + rows)
    paths = torch.full((rows, 208), 299)
    for row, depth in enumerate(depths):
        paths[row, : depth - 1] = torch.randperm(299)[: depth - 1]
        paths[row, depth - 1] = new_nodes[row]
    layout = Rectangle(paths, torch.tensor(depths) - 1, new_nodes, {3: pool}, depths)
    qkv = torch.randn(1, rows, HEADS + 2 * KV_HEADS, HEAD_DIM).to(kernels.dtype)
    angles = torch.randn(rows, 1, HEAD_DIM // 2)
    cos = angles.cos().repeat(1, 1, 2).to(kernels.dtype)
    sin = angles.sin().to(kernels.dtype)
    module = SimpleNamespace(layer_idx=3, scaling=scale)
    before = pool[:, :299].clone()

    found = kernels.decode(module, qkv, (cos, torch.cat([-sin, sin], dim=-1)), layout)

    q, k, v = qkv[0].double().split([HEADS, KV_HEADS, KV_HEADS], dim=1)
    q, k = (x * cos + rotate_half(x) * sin.repeat(1, 1, 2) for x in (q, k))
    assert_close(pool[:, new_nodes], torch.stack([k, v]))
    assert torch.equal(pool[:, :299], before)
    for row, depth in enumerate(depths):
        keys, values = pool[:, paths[row, :depth]].double().transpose(1, 2)
        expected = F.scaled_dot_product_attention(q[row, :, None], keys, values, scale=scale, enable_gqa=True)
        assert_close(found[0, row], expected.flatten())


@pytest.mark.parametrize("vocab", [6, 512, 1300])
def test_draw_gives_the_tokens_of_the_plain_one(kernels, vocab):
    logits = (3 * torch.randn(200, vocab)).to(kernels.dtype)
    logits[::2, -2:] = -torch.inf
    logits[0, [1, 3]] = 50  # a tie for a greedy row
    temperature = torch.tensor([0.0, 1.0, 0.05, 2.0]).repeat(50)[:, None]
    uniform = torch.rand(200, 1)
    tokens, logprobs = kernels.draw(logits, temperature, uniform)
    expected_tokens, expected_logprobs = _decoding.draw(logits, temperature, uniform)
    assert torch.equal(tokens, expected_tokens)
    assert _decoding._fastest(_decoding.draw, kernels) == kernels.draw
    torch.testing.assert_close(logprobs, expected_logprobs, atol=1e-4, rtol=0)


def test_draw_at_the_end_of_the_cdf_and_from_a_model_that_has_diverged(kernels):
    logits = torch.randn(42, 1300).to(kernels.dtype)
    logits[:, 700:] = -torch.inf
    logits[-2:, 5] = torch.nan
    temperature = torch.ones(42, 1)
    temperature[-1] = 0
    tokens, logprobs = kernels.draw(logits, temperature, uniform=torch.ones(42, 1))
    assert (tokens[:-2] == 699).all()
    assert logprobs[-2:].isnan().all() and tokens.min() >= 0 and tokens.max() < 1300


def test_a_tensor_of_another_dtype_is_refused(kernels):
    with pytest.raises(TypeError, match="contiguous tensor of"):
        kernels.swiglu(torch.ones(1, 2, 4, dtype=torch.float64))


@pytest.fixture
def small_models_too(monkeypatch):
    monkeypatch.setattr(cpu, "_SMALLEST_PACKED", 0)
    monkeypatch.setattr(_swaps, "_NARROWEST_FOR_KERNELS", 0)


def two_turns(path, **settings):
    """The sampler, and each request's tokens and log-probs."""
    model = LocalModel(path, make_config(**settings), adapters=True)
    prompts = [[7] * 60 + [8 + row] * row for row in (0, 0, 1, 9)]
    tokens, logprobs = [], []
    for _ in range(2):
        requests = []
        for row, prompt in enumerate(prompts):
            requests.append(Request(prompt, ReplyText(model.chat), 7, row % 2, rng=random.Random(row)))
        model.generate(requests)
        prompts = [request.prompt + request.reply.ids + [9] for request in requests]
        for request in requests:
            tokens += request.reply.ids
            logprobs += request.logprobs
    return model.sampler, tokens, logprobs


def assert_samples_as_hf(path, with_kernels, **settings):
    sampler, tokens, logprobs = two_turns(path, **settings)
    _, expected_tokens, expected_logprobs = two_turns(path, engine="hf", **settings)
    assert bool(sampler._kernels) == with_kernels
    assert tokens == expected_tokens
    assert logprobs == pytest.approx(expected_logprobs, abs=1e-4)


@pytest.mark.usefixtures("small_models_too")
@pytest.mark.parametrize("family", _swaps._FAMILIES)
def test_sampling_through_the_kernels_equals_the_hf_engine(family, tmp_path):
    assert_samples_as_hf(save_random_model(tmp_path, family, sliding_window=None), with_kernels=True)


@pytest.mark.usefixtures("small_models_too")
def test_a_pool_that_evicts_and_reuses_its_slots(tmp_path):
    path = save_random_model(tmp_path)
    assert_samples_as_hf(path, with_kernels=True, memory={"pool_tokens": 100}, budget={"context": 100})


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 0.1)])
def test_real_heads_and_padded_rows_give_the_stock_log_probs_of_the_present_weights(
    precision, tolerance, tmp_path
):
    smol_lm = {"hidden_size": 576, "num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 64}
    shape = smol_lm | {"num_hidden_layers": 1, "initializer_range": 0.04}
    paths = [save_random_model(tmp_path / str(seed), seed=seed, **shape) for seed in (0, 1)]
    model = LocalModel(paths[0], make_config(precision=precision))
    for path in paths:
        stock = stock_model(path)
        model.model.load_state_dict(stock.state_dict())
        model.clear()
        requests = []
        for row in range(17):  # which a step pads to 18
            requests.append(Request([7, 8 + row], ReplyText(model.chat), 4, 1.0, rng=random.Random(row)))
        model.generate(requests)
        assert model.sampler._kernels
        for request in requests:
            expected = stock_logprobs(stock, make_call(request.prompt, request.reply.ids))
            assert request.logprobs == pytest.approx(expected.tolist(), abs=tolerance)


@pytest.mark.usefixtures("small_models_too")
def test_a_change_to_the_plain_draw_takes_effect(tmp_path, monkeypatch):
    plain = _decoding.draw

    def top_3(logits, temperature, uniform):
        third = logits.topk(3).values[:, -1:]
        return plain(logits.masked_fill(logits < third, -torch.inf), temperature, uniform)

    monkeypatch.setattr(_decoding, "draw", top_3)
    monkeypatch.setattr("sampler.draw", top_3)
    assert_samples_as_hf(save_random_model(tmp_path), with_kernels=True)


@pytest.mark.usefixtures("small_models_too")
def test_the_kernels_run_beside_adapters(tmp_path):
    assert_samples_as_hf(save_random_model(tmp_path), with_kernels=True, lora={"rank": 2})


@pytest.mark.usefixtures("small_models_too")
def test_another_activation_is_left_to_pytorch(tmp_path):
    assert_samples_as_hf(save_random_model(tmp_path, hidden_act="gelu"), with_kernels=False)


@pytest.mark.usefixtures("small_models_too")
def test_on_several_threads_sampling_is_right_and_repeats_exactly(tmp_path):
    path = save_random_model(tmp_path)
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        assert_samples_as_hf(path, with_kernels=True)
        assert two_turns(path)[1:] == two_turns(path)[1:]
    finally:
        torch.set_num_threads(threads)


@pytest.fixture
def built_afresh(monkeypatch, small_models_too):
    monkeypatch.setattr(_native, "build", functools.cache(_native.build.__wrapped__))


@pytest.mark.usefixtures("built_afresh")
@pytest.mark.parametrize(("compiler", "warnings"), [(None, 0), (shutil.which("false"), 1)])
def test_with_no_compiler_or_one_that_fails_sampling_is_still_right(
    compiler, warnings, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(_native, "_compiler", lambda: compiler)
    assert_samples_as_hf(save_random_model(tmp_path), with_kernels=False)
    assert capsys.readouterr().err.count("could not be built") == warnings


@pytest.mark.usefixtures("built_afresh")
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    ("right", "wrong"),
    [("positions[n] + 1", "positions[n]"), ("path + start", "path")],
    ids=["own key", "block"],
)
def test_kernels_that_miss_some_keys_fail_the_parity_check(
    right, wrong, precision, tmp_path, monkeypatch, capsys
):
    source = tmp_path / "wrong.c"
    source.write_text(_native._SOURCE.read_text().replace(right, wrong))
    monkeypatch.setattr(_native, "_SOURCE", source)
    sampler, _, _ = two_turns(save_random_model(tmp_path / "model"), precision=precision)
    assert not sampler._kernels
    assert capsys.readouterr().err.count("without the CPU kernels") == 1
