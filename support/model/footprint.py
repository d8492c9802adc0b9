"""An estimate of a rank's peak memory, from a model's shape alone."""

import math
from typing import Any

import torch
import transformers

from support.config import Config
from support.model import loading, ranks

GB = 1e9


def estimate_memory(config: Config, path: str, world: int) -> dict[str, float]:
    """Gigabytes by part. Frozen roles and a dense retriever come on top."""
    from runtime import loss_needs  # here, since nothing else in this package needs the scripts

    model, memory = _weightless(path), config.memory
    shape = model.config.get_text_config()
    sizes = {name: parameter.numel() for name, parameter in model.named_parameters()}
    total, layers, hidden = sum(sizes.values()), shape.num_hidden_layers, shape.hidden_size
    compute = loading.compute_dtype(config).itemsize

    # A trained weight costs 4 bytes, its gradient 4 (one a route with CAPO), and Adam's moments 8.
    mlp_only = config.capo.mode in ("units", "random")
    blocks = loading.decoder_layers(model).named_modules()
    linear = [m for name, m in blocks if isinstance(m, torch.nn.Linear) and ("mlp" in name or not mlp_only)]
    if config.lora:
        trained, fixed = sum(config.lora.rank * (m.in_features + m.out_features) for m in linear), total
    else:
        trained = sum(m.weight.numel() for m in linear) if mlp_only else total
        fixed = total - trained
    gradients = 1 if config.capo.mode == "off" else len(config.capo.routes)
    trainer = trained * (12 + 4 * gradients) + fixed * compute + bool(config.critic) * total * 16

    own_reference = loss_needs(config).reference and (
        config.reference or not config.lora
    )  # taken to be the policy's size
    copies = total * compute * (2 if own_reference else 1)

    # Kept for the backward pass, per node and layer: the MLP's four wide tensors, a dozen narrow ones, and
    # the gathered keys and values. Per predicting position: four fp32 rows of the vocabulary.
    nodes, kv = max(memory.pack_nodes, config.budget.context), _kv_width(shape)
    wide = getattr(shape, "intermediate_size", 4 * hidden)
    layer = (nodes * (4 * wide + 12 * hidden) + min(memory.pack_keys, 4 * nodes) * kv) * compute
    # In bf16, a CPU also keeps the attention scores, and samples from a packed copy of the weights.
    if packed := compute == 2 and ranks.pick_device(config.device).type == "cpu":
        layer += nodes * shape.num_attention_heads * min(config.budget.context // 2, 512) * compute
    kept = layers * nodes * hidden * 4 + layer if config.optim.activation_checkpointing else layers * layer
    update = kept + max(memory.pack_positions, config.budget.reply) * shape.vocab_size * 16
    rollout = (layers * memory.pool_tokens + memory.decode_keys) * kv * compute + packed * total * compute

    return {
        "trainer": trainer / world / GB,
        "sampler and reference": copies / GB,
        "activations or KV pool": max(update, rollout) / GB,  # the pool is freed before each update
        "libraries": 0.7,
    }


def frozen_role_memory(config: Config, path: str) -> float:
    """Gigabytes for its weights and its own KV pool."""
    model = _weightless(path)
    shape = model.config.get_text_config()
    pool = shape.num_hidden_layers * config.memory.pool_tokens * _kv_width(shape)
    return (model.num_parameters() + pool) * loading.compute_dtype(config).itemsize / GB


def _weightless(path: str) -> Any:
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(loading.load_config(path))


def _kv_width(shape: Any) -> int:
    """Numbers in one token's key and value, in one layer."""
    return 2 * math.prod(loading.kv_shape(shape))
