"""Whether tree attention gives an architecture's own results: tried on a small random model of its kind."""

import copy
import math
from collections.abc import Callable
from typing import Any

import torch
import transformers

from nanocapo.config import Memory
from nanocapo.cpu import forwarding
from nanocapo.engine import _gradients
from nanocapo.engine._kernels import Rectangle
from nanocapo.engine._native import CpuKernels
from nanocapo.records import Call

_LAYERS = 4
_VOCABULARY = 64
_TOLERANCE = 1e-3
_RELATIVE_TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 0.1}  # of a token's logits, or its gradient
_KERNEL_TOLERANCE = 0.03  # of a token's gradient through one kernel in bf16


def declared_obstacle(shape: Any) -> str | None:
    """What a text config shows, and a trial on a few short sequences could miss."""
    layer_types = set(getattr(shape, "layer_types", None) or [])
    window = getattr(shape, "sliding_window", None) or getattr(shape, "attention_chunk_size", None)
    window_bites = window and window < getattr(shape, "max_position_embeddings", window + 1)
    if layer_types - {"full_attention"} or (not layer_types and window_bites):
        return "it has sliding-window or recurrent layers"
    if getattr(shape, "attn_logit_softcapping", None):
        return "it soft-caps attention scores"
    if unscaled_length(shape) < math.inf:
        return "its positions are scaled by the length of the whole batch"
    return None


def unscaled_length(shape: Any) -> float:
    """Past this many tokens, a model with this config scales all positions by its batch's longest row."""
    shape = shape.get_text_config()
    rope = getattr(shape, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return rope["original_max_position_embeddings"]
    return shape.max_position_embeddings if rope.get("rope_type") == "dynamic" else math.inf


def tried_obstacle(shape: Any) -> str | None:
    try:
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.manual_seed(0)
            gap = _largest_gap(_small(shape))
    except Exception as error:  # an architecture that the tree cannot run may fail in any way
        return f"its parity check ended in a {type(error).__name__}"
    return None if gap < _TOLERANCE else f"its log-probs were {gap:.2g} off in a parity check"


def same_with(
    shape: Any,
    swaps: Callable[[Any], dict[Any, Any]],
    dtype: torch.dtype,
    trial: Callable[[Any], torch.Tensor],
) -> bool:
    """Whether a model of this kind gives the same rows in `trial` with the forwards that `swaps` makes."""
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.no_grad():
        torch.manual_seed(0)
        small = transformers.AutoModelForCausalLM.from_config(_with_own_heads(shape), dtype=dtype).eval()
        for parameter in small.parameters():  # biases start at 0 and norms at 1, where a mistake cannot show
            if parameter.ndim == 1:
                parameter += torch.rand_like(parameter) - 0.5
        expected = trial(small)
        try:
            with forwarding(swaps(small)):
                found = trial(small)
        except (AttributeError, RuntimeError, TypeError, ValueError):  # transformers has changed its modules
            return False
    return _worst_error(found, expected) < _RELATIVE_TOLERANCE[dtype]


def _worst_error(found: torch.Tensor, expected: torch.Tensor) -> float:
    """Of any row, relative to its length."""
    errors = (found - expected).norm(dim=-1) / expected.norm(dim=-1)
    return errors.max().item()


def prefill_and_decode(model: Any) -> torch.Tensor:
    """Logits: of a prompt, and then of a step whose rows branch from its end, its middle and its start."""
    from nanocapo import tree
    from nanocapo.sampler import new_pool

    length = 100  # more keys than the CPU kernels score at a time
    pool = new_pool(model, slots=length + 3)
    prompt = tree.Run(tokens=[node % _VOCABULARY for node in range(length)], path=list(range(length)))
    prefill = tree.Layout([prompt], model.device, pool)
    of_prompt = model(**prefill.inputs(), use_cache=False).logits[0]

    tokens = torch.tensor([6, 7, 8])
    positions = torch.tensor([length, length // 2, 2])
    new_nodes = length + torch.arange(3)
    paths = torch.arange(length + 1).repeat(3, 1)  # each row follows the prompt
    paths[range(3), positions] = new_nodes  # and ends in a node of its own
    step = Rectangle(paths, positions, new_nodes, pool, depths=[length + 1])
    of_rows = model(tokens[None], position_ids=positions[None], layout=step, use_cache=False).logits[0]
    return torch.cat([of_prompt, of_rows]).float()


@torch.enable_grad()
def gradients(model: Any) -> torch.Tensor:
    """Of the tokens' embeddings and the final norm, from a training pass over two runs that branch."""
    layout = _branching_pack()
    logits = model(**layout.inputs(), use_cache=False).logits
    weights = model.get_input_embeddings().weight, model.base_model.norm.weight
    of_embeddings, of_norm = torch.autograd.grad(logits.logsumexp(-1).sum(), weights)
    return torch.cat([of_embeddings[layout.tokens], of_norm[None]])


def _branching_pack() -> Any:
    from nanocapo import tree

    trunk = tree.Run(tokens=range(50), path=list(range(50)))
    branch = tree.Run(tokens=range(50, 62), path=[*range(40), *range(50, 62)])
    return tree.Layout([trunk, branch], torch.device("cpu"))


def same_gradients(kernels: CpuKernels, exact: CpuKernels) -> bool:
    """Whether the bf16 build gives the gradients of the fp32 one.

    The kernels are tried with no model around them, whose rounding alone would move a gradient by a tenth.
    """
    with torch.inference_mode(False), torch.enable_grad():
        pairs = zip(_kernel_gradients(kernels), _kernel_gradients(exact))
        return all(_worst_error(found, expected) < _KERNEL_TOLERANCE for found, expected in pairs)


def _kernel_gradients(kernels: CpuKernels) -> list[torch.Tensor]:
    """A row for each token, or one for a weight. Every build gets the same numbers, which bf16 holds."""
    generator = torch.Generator().manual_seed(0)

    def random(*size: int) -> torch.Tensor:
        return torch.randn(size, generator=generator).bfloat16().to(kernels.dtype).requires_grad_()

    layout = _branching_pack()
    tokens = len(layout.tokens)
    d = kernels.head_dim
    qkv = random(1, tokens, kernels.heads + 2 * kernels.kv_heads, d)
    angles = random(tokens, 1, d).tanh(), random(tokens, 1, d).tanh()
    gate, up, x = random(3, tokens, d)
    weight = random(1, d)
    outputs = [
        _gradients.Attention.apply(kernels, qkv, angles, layout, d**-0.5),
        _gradients.SwiGlu.apply(kernels, gate, up),
        _gradients.RmsNorm.apply(kernels, weight[0], 1e-6, x),
    ]
    output_grads = [random(*output.shape) for output in outputs]
    of_qkv, *others = torch.autograd.grad(outputs, [qkv, gate, up, x, weight], output_grads)
    return [of_qkv.flatten(2), *others]


def _with_own_heads(shape: Any) -> Any:
    """A small config with the model's own attention heads, since the CPU kernels are built for those."""
    small = _small(shape)
    small.head_dim = small.hidden_size // small.num_attention_heads
    small.num_attention_heads = shape.num_attention_heads
    small.num_key_value_heads = shape.num_key_value_heads
    small.hidden_size += -small.hidden_size % small.num_attention_heads  # Llama wants a multiple
    return small


def _small(shape: Any) -> Any:
    """Heads keep their width, since rotary settings depend on it."""
    small = copy.deepcopy(shape)
    heads = shape.num_attention_heads
    head_dim = getattr(shape, "head_dim", None) or shape.hidden_size // heads
    grouped = getattr(shape, "num_key_value_heads", heads) != heads
    sizes = {
        "vocab_size": _VOCABULARY,
        "num_hidden_layers": min(shape.num_hidden_layers, _LAYERS),
        "hidden_size": 2 * head_dim,
        "num_attention_heads": 2,
        "num_key_value_heads": 1 if grouped else 2,
        "intermediate_size": 16,
        "moe_intermediate_size": 16,
        "shared_expert_intermediate_size": 16,
        "initializer_range": head_dim**-0.5,  # large enough for attention to matter
        "pad_token_id": None,
    }
    for name, value in sizes.items():
        if hasattr(small, name):
            setattr(small, name, value)
    if getattr(small, "layer_types", None):
        small.layer_types = small.layer_types[:_LAYERS]
    return small


def _largest_gap(shape: Any) -> float:
    """Over two calls that branch, in a training pass and through the sampler's KV pool."""
    from nanocapo import tree
    from nanocapo.sampler import new_pool

    model = transformers.AutoModelForCausalLM.from_config(
        shape, dtype=torch.float32, attn_implementation="eager"
    )
    model.eval()
    prompt = [5, 6, 7, 8]
    replies = [[9, 10, 11, 12], [13, 14, 15]]
    expected = []
    for reply in replies:
        logits = model(torch.tensor([prompt + reply]), use_cache=False).logits[0, len(prompt) - 1 : -1]
        expected += logits.log_softmax(-1)[range(len(reply)), reply].tolist()

    model.set_attn_implementation("tree")
    calls = [Call("", "", None, [], prompt_ids=prompt, sampled_ids=reply) for reply in replies]
    [pack] = tree.pack_calls(calls, Memory())
    trained, _ = tree.token_logprobs(model, pack, "tree")

    pool = new_pool(model, len(pack.trie))
    for run in pack.runs:
        logits = model(**tree.Layout([run], model.device, pool).inputs(), use_cache=False).logits[0]
    sampled = logits[-1].log_softmax(-1)[replies[-1][-1]]
    gaps = torch.cat([trained - torch.tensor(expected), sampled[None] - expected[-1]])
    return gaps.abs().max().item()
