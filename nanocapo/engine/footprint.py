"""An estimate of a rank's peak memory, from a model's shape alone."""

import math
from typing import Any

import torch
import transformers

from nanocapo import distributed
from nanocapo import model as loading
from nanocapo.config import Config
from nanocapo.engine._kernels import flash_attn_2
from nanocapo.engine._swaps import kernels_suit

GB = 1e9


def estimate_memory(config: Config, path: str, world: int) -> dict[str, float]:
    """Gigabytes by part. Frozen roles and a dense retriever come on top."""
    from nanocapo.runtime import loss_needs

    model = _weightless(path)
    total = model.num_parameters()
    compute = loading.compute_dtype(config).itemsize  # bytes a number

    # A trained weight costs 4 bytes, Adam's moments 8, and its gradient 4: with CAPO, 4 a route.
    trained = _trained_weights(model, config)
    fixed = total if config.lora else total - trained
    gradients = 1 if config.capo.mode == "off" else len(config.capo.routes)
    trainer = trained * (12 + 4 * gradients) + fixed * compute
    if config.critic:
        trainer += total * 16

    # Under LoRA the base weights are the reference. Another model is taken to be the policy's size.
    own_reference = loss_needs(config).reference and (config.reference or not config.lora)
    copies = total * compute * (2 if own_reference else 1)

    on_cpu = distributed.pick_device(config.device).type == "cpu"
    shape = model.config.get_text_config()
    in_c = on_cpu and config.engine != "hf" and kernels_suit(model.config)
    update = _activation_bytes(shape, config, compute, on_cpu, in_c)
    if compute == 2 and world == 1:  # autocast's copy of the trained weights
        update += trained * compute
    keys = shape.num_hidden_layers * config.memory.pool_tokens + config.memory.decode_keys
    rollout = keys * _kv_width(shape) * compute
    if on_cpu:  # it samples from a packed copy of the weights
        rollout += total * compute

    # The pool is freed before each update. But a CPU's allocator is set to keep what is freed, and finds
    # little of it a fit for the next phase. Over many steps it strands about another fp32 model's worth.
    stranded = 0 if config.memory.release_every else total * 4
    kept = min(update, rollout) + stranded if on_cpu else 0
    return {
        "trainer": trainer / world / GB,
        "sampler and reference": copies / GB,
        "activations or KV pool": max(update, rollout) / GB,
        "kept by the allocator": kept / GB,
        "libraries": 0.7,
    }


def _trained_weights(model: Any, config: Config) -> int:
    mlp_only = config.capo._by_units
    if not (mlp_only or config.lora):
        return model.num_parameters()
    count = 0
    for name, module in loading.decoder_layers(model).named_modules():
        if isinstance(module, torch.nn.Linear) and ("mlp" in name or not mlp_only):
            outputs, inputs = module.weight.shape
            count += config.lora.rank * (inputs + outputs) if config.lora else inputs * outputs
    return count


def _activation_bytes(shape: Any, config: Config, compute: int, on_cpu: bool, in_c: bool) -> int:
    """What the largest pack keeps for its backward pass."""
    memory = config.memory
    nodes = max(memory.pack_nodes, config.budget.context)
    wide = getattr(shape, "intermediate_size", 4 * shape.hidden_size)
    if in_c:  # the CPU kernels keep no steps in between, and gather nothing
        in_fp32 = 3 * shape.hidden_size  # the two norms' inputs and the queries, whatever the compute dtype
        narrow = 3 * shape.hidden_size + _kv_width(shape)  # the norms' and attention's outputs, and the pool
        numbers = nodes * (3 * wide + narrow + in_fp32 * 4 // compute)
    else:
        numbers = nodes * (4 * wide + 12 * shape.hidden_size)  # four wide tensors, and a dozen narrow ones
        numbers += _attention_numbers(shape, config, nodes, compute, on_cpu)
    layer = numbers * compute

    kept = shape.num_hidden_layers * layer
    if config.optim.activation_checkpointing:  # each layer's input, and one layer in full
        kept = shape.num_hidden_layers * nodes * shape.hidden_size * 4 + layer
    positions = max(memory.pack_positions, config.budget.reply)
    return kept + positions * shape.vocab_size * 16  # four fp32 rows of the vocabulary for each


def _attention_numbers(shape: Any, config: Config, nodes: int, compute: int, on_cpu: bool) -> int:
    """What PyTorch's attention keeps of one layer: the keys and values gathered along each run's path."""
    keys = config.memory.pack_keys
    if on_cpu:
        gathered = min(keys, 4 * nodes) * _kv_width(shape)
        scores = nodes * shape.num_attention_heads * min(config.budget.context // 2, 512)
        return gathered + scores if compute == 2 else gathered
    kv_heads, _ = loading.kv_shape(shape)
    has_gqa = compute == 2 and flash_attn_2()  # the other kernels take a copy for each query head
    copies = 1 if has_gqa else shape.num_attention_heads // kv_heads
    return keys * copies * _kv_width(shape)


def frozen_role_memory(config: Config, path: str) -> float:
    """Gigabytes for its weights and its own KV pool."""
    model = _weightless(path)
    shape = model.config.get_text_config()
    pool = shape.num_hidden_layers * config.memory.pool_tokens * _kv_width(shape)
    copies = 2 if distributed.pick_device(config.device).type == "cpu" else 1  # the second is packed
    return (copies * model.num_parameters() + pool) * loading.compute_dtype(config).itemsize / GB


def _weightless(path: str) -> Any:
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(loading.load_config(path))


def _kv_width(shape: Any) -> int:
    """Numbers in one token's key and value, in one layer."""
    return 2 * math.prod(loading.kv_shape(shape))
