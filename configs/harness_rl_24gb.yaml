# harness_rl_units on one 24 GB card, with the retriever elsewhere: LoRA, a shorter context and smaller packs.
# The learning rate is ours. Adapters need a far higher one than the paper's full training.
extends: harness_rl_units
out: runs/harness_rl_24gb
lora: {rank: 16}
optim: {lr: 1e-5}
budget: {context: 8192, reply: 768, observation: 1024}
memory: {pack_nodes: 4096, pack_positions: 768, pack_keys: 65536, pool_tokens: 49152, decode_keys: 131072}
