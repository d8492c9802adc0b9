"""The C kernels, each against PyTorch in float64, and the sampler and the trainer with and without them."""

import copy
import functools
import random
import shutil
from pathlib import Path

import common
import pytest
import torch
import torch.nn.functional as F
from common import make_call, make_config, stock_logprobs, stock_model
from transformers.models.llama.modeling_llama import rotate_half

from nanocapo import model as loading
from nanocapo.chat import ReplyText
from nanocapo.engine import _decoding, _gradients, _native, _swaps, footprint
from nanocapo.engine._kernels import Rectangle
from nanocapo.engine._packing import PackedDecoder, PackedLinear
from nanocapo.learner import Learner
from nanocapo.runtime import LocalModel
from nanocapo.sampler import Request
from nanocapo.tree import Layout, Run, pack_calls, token_logprobs

pytestmark = pytest.mark.skipif(not _native._compiler(), reason="the kernels need glibc and a C compiler")

HEAD_DIM, HEADS, KV_HEADS = 24, 6, 2  # a head is no whole number of vectors
# With narrower heads, bf16's own rounding comes to the parity check's tolerance.
save_random_model = functools.partial(common.save_random_model, head_dim=32)
# Sums are in fp32, so a result is off by the rounding to its dtype.
TOLERANCES = {torch.float32: {"rtol": 1e-5, "atol": 1e-5}, torch.bfloat16: {"rtol": 2**-8, "atol": 1e-5}}

# The tiles and paired products of AVX-512 bf16, from instructions that any CPU with AVX2 has.
EMULATION = ["-march=x86-64", "-O1", "-D__AVX512F__", "-D__AVX512BF16__"]
EMULATION += ["-mfma", "-fexpensive-optimizations"]  # multiply-adds round once, as in the real build
EMULATION += [f"-I{Path(__file__).with_name('avx512_bf16')}"]
build_emulated = functools.cache(_native.build.__wrapped__)


@pytest.fixture
def emulated(monkeypatch):
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        pytest.skip("the emulation needs an x86 CPU with fused multiply-adds")
    monkeypatch.setattr(_native, "_FLAGS", [*_native._FLAGS, *EMULATION])
    monkeypatch.setattr(_native, "build", build_emulated)


@pytest.fixture(params=["this CPU", "emulated"])
def either_cpu(request):
    if request.param == "emulated":
        request.getfixturevalue("emulated")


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
    gate_up = torch.randn(2, 5, 2 * 37).to(kernels.dtype)
    gate_up[0, 0, :2] = torch.tensor([-200, 200])
    gate, up = gate_up.double().chunk(2, dim=-1)
    assert_close(kernels.swiglu(*gate_up.chunk(2, dim=-1)), F.silu(gate) * up)


def random_angles(tokens, dtype):
    """As the kernels take them, and a function that rotates [tokens, heads, d] by them as Llama does."""
    angles = torch.randn(tokens, 1, HEAD_DIM // 2)
    cos = angles.cos().repeat(1, 1, 2).to(dtype)
    sin = angles.sin().to(dtype)
    return (cos, torch.cat([-sin, sin], dim=-1)), lambda x: x * cos + rotate_half(x) * sin.repeat(1, 1, 2)


def attend_one(query, keys, values, scale):
    """query [H, d], and keys and values [depth, Hkv, d] -> [H x d]."""
    keys, values = keys.transpose(0, 1), values.transpose(0, 1)
    return F.scaled_dot_product_attention(
        query[:, None], keys, values, scale=scale, enable_gqa=True
    ).flatten()


def attention_tolerance(kernels, scale):
    """Paired products round queries and weights too, and a score's error grows with the scale."""
    if kernels.dtype == torch.bfloat16 and kernels.call("has_linear"):
        return {"rtol": 1e-5, "atol": 2**-6 * max(scale, 1)}
    return TOLERANCES[kernels.dtype]


@pytest.mark.usefixtures("either_cpu")
@pytest.mark.parametrize("scale", [0.2, 8.0])  # with the second, one key takes nearly all the weight
@pytest.mark.parametrize("shared", [0, 40, 70])
def test_decode_rotates_stores_and_attends_along_each_path(kernels, scale, shared):
    depths = [200, 72, 71, 90, 1, 2, 31, 32, 33, 34, *range(60, 85)]  # around the ends of blocks and panels
    rows = len(depths)
    pool = torch.randn(2, 300 + rows, KV_HEADS, HEAD_DIM).to(kernels.dtype)
    pool[:, 299:] = torch.nan  # never written
    new_nodes = torch.arange(300, 300 + rows)
    paths = torch.full((rows, 208), 299)
    for row, depth in enumerate(depths):
        paths[row, : depth - 1] = torch.cat([torch.arange(shared), torch.randperm(299)])[: depth - 1]
        paths[row, depth - 1] = new_nodes[row]
    layout = Rectangle(paths, torch.tensor(depths) - 1, new_nodes, {3: pool}, depths)
    qkv = torch.randn(1, rows, HEADS + 2 * KV_HEADS, HEAD_DIM).to(kernels.dtype)
    angles, rotate = random_angles(rows, kernels.dtype)
    before = pool[:, :299].clone()

    found, _, _ = kernels.attend(qkv, kernels.context(angles, pool, layout, scale))

    q, k, v = qkv[0].double().split([HEADS, KV_HEADS, KV_HEADS], dim=1)
    assert_close(pool[:, new_nodes], torch.stack([rotate(k), v]))
    assert torch.equal(pool[:, :299], before)
    for row, (query, depth) in enumerate(zip(rotate(q), depths)):
        expected = attend_one(query, *pool[:, paths[row, :depth]].double(), scale)
        torch.testing.assert_close(found[0, row].double(), expected, **attention_tolerance(kernels, scale))


@pytest.mark.usefixtures("either_cpu")
def test_decode_ignores_an_offset_in_every_score(kernels):
    """As Qwen2's biases give. A row's shared prefix and its own keys are scored apart, and must agree."""
    rows, shared, depth = 4, 20, 40
    pool = torch.randn(2, shared + rows * (depth - shared), KV_HEADS, HEAD_DIM).to(kernels.dtype)
    own_nodes = torch.arange(shared, pool.shape[1]).view(rows, -1)
    paths = torch.cat([torch.arange(shared).expand(rows, -1), own_nodes], dim=1)
    positions = torch.full([rows], depth - 1)
    layout = Rectangle(paths, positions, paths[:, -1].clone(), {0: pool}, [depth])
    qkv = torch.randn(1, rows, HEADS + 2 * KV_HEADS, HEAD_DIM).to(kernels.dtype)
    q, k, _ = qkv[0].split([HEADS, KV_HEADS, KV_HEADS], dim=1)
    q[..., 0] = 30
    k[..., 0] = pool[0, ..., 0] = 120
    cos = torch.ones(rows, 1, HEAD_DIM, dtype=kernels.dtype)
    unrotated = cos, torch.zeros_like(cos)
    scale = HEAD_DIM**-0.5

    found, _, _ = kernels.attend(qkv, kernels.context(unrotated, pool, layout, scale))

    for row in range(rows):
        expected = attend_one(q[row].double(), *pool[:, paths[row]].double(), scale)
        torch.testing.assert_close(found[0, row].double(), expected, atol=2**-6, rtol=0)


@pytest.fixture
def fp32():
    torch.manual_seed(0)
    return _native.build(torch.float32, HEAD_DIM, HEADS, KV_HEADS)


@pytest.fixture(params=[1, 3], ids="{} threads".format)
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


def assert_same_with_gradients(ours, plain, inputs, tolerance=1e-5, mask=1):
    inputs = [x.requires_grad_() for x in inputs]
    found, expected = ours(*inputs), plain(*[x.double() for x in inputs])
    out_grad = torch.randn_like(found) * mask
    found_grads = torch.autograd.grad(found, inputs, out_grad)
    expected_grads = torch.autograd.grad(expected, inputs, out_grad.double())
    torch.testing.assert_close(found.double(), expected, atol=tolerance, rtol=tolerance)
    torch.testing.assert_close(found_grads, expected_grads, atol=tolerance, rtol=tolerance)


@pytest.mark.usefixtures("threads")
def test_the_gradients_of_rms_norm_and_swiglu(kernels):
    tolerance = TOLERANCES[kernels.dtype]["rtol"]
    assert_same_with_gradients(
        lambda weight, x: _gradients.RmsNorm.apply(kernels, weight, 0.1, x[:, :, :2]),
        lambda weight, x: F.rms_norm(x[:, :, :2], [37], weight, eps=0.1),
        [torch.randn(37).to(kernels.dtype), torch.randn(1, 5, 3, 37).to(kernels.dtype)],
        tolerance,
    )
    gate = torch.randn(1, 5, 37)
    gate[0, 0, :2] = torch.tensor([-200, 200])
    assert_same_with_gradients(
        lambda gate, up: _gradients.SwiGlu.apply(kernels, gate, up),
        lambda gate, up: F.silu(gate) * up,
        [gate.to(kernels.dtype), torch.randn(1, 5, 37).to(kernels.dtype)],
        tolerance,
    )


@pytest.mark.usefixtures("threads", "either_cpu")
@pytest.mark.parametrize(
    ("dtype", "scale", "tolerance"),
    [(torch.float32, 0.2, 1e-5), (torch.float32, 4.0, 1e-3), (torch.bfloat16, 0.2, 2**-6)],
)
@pytest.mark.parametrize("every", [1, 29])  # with the second, whole panels get no gradient
def test_attention_over_a_pack_and_its_gradient(dtype, scale, tolerance, every):
    torch.manual_seed(0)
    kernels = _native.build(dtype, HEAD_DIM, HEADS, KV_HEADS)
    runs = [Run([0] * 70, list(range(70)))]
    tokens = 70
    for shared, count in [(70, 1), (31, 11), (32, 10), (0, 33), (5, 2)]:  # each branches from the run before
        runs.append(Run([0] * count, [*runs[-1].path[:shared], *range(tokens, tokens + count)]))
        tokens += count
    layout = Layout(runs, torch.device("cpu"))
    angles, rotate = random_angles(tokens, dtype)

    def plain(qkv):
        q, k, v = qkv[0].split([HEADS, KV_HEADS, KV_HEADS], dim=1)
        q, k = rotate(q), rotate(k)
        rows = []
        for run in runs:
            for depth in range(len(run.path) - len(run.tokens), len(run.path)):
                seen = run.path[: depth + 1]
                rows.append(attend_one(q[seen[-1]], k[seen], v[seen], scale))
        return torch.stack(rows)[None]

    def ours(qkv):
        return _gradients.Attention.apply(kernels, qkv, angles, layout, scale)

    qkv = torch.randn(1, tokens, HEADS + 2 * KV_HEADS, HEAD_DIM).to(dtype)
    has_gradient = torch.arange(tokens)[:, None] % every == 0
    assert_same_with_gradients(ours, plain, [qkv], tolerance, has_gradient)


def test_a_path_that_leaves_the_pool_is_refused(fp32):
    layout = Layout([Run([0], [0, 1])], torch.device("cpu"))
    qkv = torch.randn(1, 1, HEADS + 2 * KV_HEADS, HEAD_DIM)
    with pytest.raises(IndexError, match="not in the pool"):
        _gradients.Attention.apply(fp32, qkv, random_angles(1, torch.float32)[0], layout, 1.0)


@pytest.mark.usefixtures("threads", "either_cpu")
@pytest.mark.parametrize("rows", [1, 8, 65, 139])
@pytest.mark.parametrize("inputs", [5, 64, 1547])  # the last is summed in three parts
def test_packed_linear_layers(fp32, rows, inputs):
    layers = [torch.nn.Linear(inputs, 50), torch.nn.Linear(inputs, 99, bias=False)]
    layers[1].weight.data = layers[1].weight.data.T.contiguous().T
    x = torch.randn(1, rows, inputs)
    with torch.no_grad():
        found = PackedLinear(fp32, layers)(x)
        assert_close(found, torch.cat([layer.double()(x.double()) for layer in layers], dim=-1))


@pytest.mark.usefixtures("threads", "either_cpu")
@pytest.mark.parametrize("rows", [1, 65])
@pytest.mark.parametrize(("inputs", "rounding"), [(6, 1e-5), (64, 1e-5), (3094, 2**-6)])  # of partial sums
def test_packed_linear_layers_in_bf16(rows, inputs, rounding):
    torch.manual_seed(0)
    bf16 = _native.build(torch.bfloat16, HEAD_DIM, HEADS, KV_HEADS)
    assert not PackedLinear.suits(bf16, torch.nn.Linear(inputs + 1, 50).bfloat16())
    layers = [torch.nn.Linear(inputs, 50).bfloat16(), torch.nn.Linear(inputs, 99, bias=False).bfloat16()]
    if not PackedLinear.suits(bf16, layers[0]):
        pytest.skip("this CPU multiplies bf16 through oneDNN")
    x = torch.randn(1, rows, inputs).bfloat16()
    with torch.no_grad():
        found = PackedLinear(bf16, layers)(x)
        expected = torch.cat([layer.double()(x.double()) for layer in layers], dim=-1)
    torch.testing.assert_close(found.double(), expected, rtol=2**-8, atol=rounding)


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
    with pytest.raises(TypeError, match=r"was given torch\.float64"):
        kernels.swiglu(*torch.ones(2, 1, 2, 4, dtype=torch.float64))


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
        in_one_call = [isinstance(forward, PackedDecoder) for forward in model.sampler.linears.values()]
        assert any(in_one_call) == (precision == "fp32" or model.sampler._kernels.call("has_linear"))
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
def test_a_trained_model_can_be_copied_and_refuses_a_second_derivative(tmp_path):
    path = save_random_model(tmp_path)
    model = Learner(make_config(model=path), "tree").model
    snapshot = copy.deepcopy(model)
    for parameter in model.parameters():
        parameter.data.zero_()
    call = make_call([7, 9], [8, 9, 10])
    [pack] = pack_calls([call], make_config().memory)
    logprobs, _ = token_logprobs(snapshot, pack, "tree")
    torch.testing.assert_close(logprobs, stock_logprobs(stock_model(path), call), atol=1e-4, rtol=0)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(logprobs.sum(), list(snapshot.parameters()), create_graph=True)


def test_the_memory_estimate_knows_that_the_kernels_keep_less(tmp_path, monkeypatch):
    path = save_random_model(tmp_path, hidden_size=256)
    config = make_config(precision="fp32", device="cpu", memory={"pack_nodes": 20_000})
    with_kernels = footprint.estimate_memory(config, path, 1)["activations or KV pool"]
    monkeypatch.setenv("NANOCAPO_CPU_KERNELS", "0")
    assert with_kernels < 0.7 * footprint.estimate_memory(config, path, 1)["activations or KV pool"]


@pytest.mark.usefixtures("small_models_too")
def test_another_activation_is_left_to_pytorch(tmp_path):
    assert_samples_as_hf(save_random_model(tmp_path, hidden_act="gelu"), with_kernels=False)


@pytest.mark.usefixtures("small_models_too", "threads")
def test_on_any_threads_sampling_is_right_and_repeats_exactly(tmp_path):
    path = save_random_model(tmp_path)
    assert_samples_as_hf(path, with_kernels=True)
    assert two_turns(path)[1:] == two_turns(path)[1:]


def trained_gradients(path, engine, **settings):
    """Of two calls that branch, and whether the kernels made them."""
    config = make_config(model=path, **settings)
    learner = Learner(config, engine)
    calls = [make_call([7, 9] * 20, [8, 9, 10]), make_call([7, 9] * 20 + [11], [12] * 15)]
    for pack in pack_calls(calls, config.memory, engine):
        with loading.autocast(config):
            logprobs, _ = token_logprobs(learner.model, pack, engine)
        logprobs.sum().backward()
    swapped = any("forward" in vars(layer.self_attn) for layer in learner.model.base_model.layers)
    return {name: parameter.grad for name, parameter in learner.parameters.items()}, swapped


@pytest.mark.usefixtures("small_models_too", "threads")
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *[(family, {}) for family in _swaps._FAMILIES],
        ("llama", {"lora": {"rank": 2}}),
        ("llama", {"optim": {"activation_checkpointing": True}}),
    ],
)
def test_training_through_the_kernels_equals_the_hf_engine_and_repeats_exactly(family, settings, tmp_path):
    path = save_random_model(tmp_path, family, sliding_window=None)
    found, swapped = trained_gradients(path, "tree", **settings)
    assert swapped
    torch.testing.assert_close(found, trained_gradients(path, "hf", **settings)[0], atol=1e-3, rtol=1e-4)
    torch.testing.assert_close(found, trained_gradients(path, "tree", **settings)[0], atol=0, rtol=0)


@pytest.mark.usefixtures("small_models_too")
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("qwen3", {}),
        ("llama", {"lora": {"rank": 2}}),
        ("llama", {"optim": {"activation_checkpointing": True}}),
    ],
)
def test_training_in_bf16_is_as_near_the_fp32_gradient_as_the_hf_engine_is(
    family, settings, tmp_path, monkeypatch
):
    path = save_random_model(tmp_path, family, sliding_window=None)
    called = set()
    call = _native.CpuKernels.call
    monkeypatch.setattr(
        _native.CpuKernels, "call", lambda self, name, *given: called.add(name) or call(self, name, *given)
    )

    def gradient(engine, precision):
        called.clear()
        by_name, _ = trained_gradients(path, engine, precision=precision, **settings)
        return torch.cat([each.flatten() for each in by_name.values()])

    exact = gradient("hf", "fp32")
    stock = gradient("hf", "bf16")
    ours = gradient("tree", "bf16")
    assert torch.equal(ours, gradient("tree", "bf16"))  # this one has no parity check before it
    assert called >= {"attend_backward", "swiglu_backward", "rms_norm_backward"}
    assert (ours - exact).norm() < 1.5 * (stock - exact).norm() < 0.3 * exact.norm()


@pytest.mark.usefixtures("small_models_too", "emulated")
def test_paired_products_pass_the_parity_checks(tmp_path):
    model = loading.load_model(save_random_model(tmp_path), "tree", torch.float32)
    assert _swaps.training_kernels(model, torch.bfloat16).call("has_linear")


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
@pytest.mark.parametrize(
    ("precision", "file", "right", "wrong"),
    [
        ("bf16", "decode.c", "positions[n] + 1 - shared", "positions[n] - shared"),
        ("bf16", "attention.c", "panel.path + start;", "panel.path;"),
        ("bf16", "decode.c", "path + start,", "path,"),
        ("fp32", "layer.c", "layer->mlp_norm", "layer->attention_norm"),
        ("fp32", "attention_backward.c", "n, -1)", "n, 1)"),
    ],
    ids=["own key", "shared block", "own block", "layer", "gradient"],
)
def test_wrong_kernels_fail_the_parity_check(precision, file, right, wrong, tmp_path, monkeypatch, capsys):
    sources = shutil.copytree(_native._SOURCES, tmp_path / "sources")
    (sources / file).write_text((sources / file).read_text().replace(right, wrong))
    monkeypatch.setattr(_native, "_SOURCES", sources)
    sampler, _, _ = two_turns(save_random_model(tmp_path / "model"), precision=precision)
    assert not sampler._kernels
    assert capsys.readouterr().err.count("without the CPU kernels") == 1


@pytest.mark.usefixtures("built_afresh")
def test_a_gradient_that_is_wrong_only_in_bf16_fails_the_parity_check(tmp_path, monkeypatch, capsys):
    sources = shutil.copytree(_native._SOURCES, tmp_path / "sources")
    file = sources / "attention_backward.c"
    file.write_text(file.read_text().replace("lane / GROUP;", "lane / GROUP - BF16;"))  # all but its own key
    monkeypatch.setattr(_native, "_SOURCES", sources)
    model = loading.load_model(save_random_model(tmp_path / "model"), "tree", torch.float32)
    assert _swaps.training_kernels(model, torch.float32)
    assert not _swaps.training_kernels(model, torch.bfloat16)
    assert capsys.readouterr().err.count("without the CPU kernels") == 1
