"""A loss: on-policy distillation. The policy samples, and a teacher with its tokenizer grades each token.

python train.py --config quickstart stages.rl.loss=examples/distill.py:loss \\
    stages.rl.reference=HuggingFaceTB/SmolLM2-360M-Instruct
"""

from dataclasses import replace

from nanocapo.losses import Terms, Tokens, clipped


def loss(tokens: Tokens) -> Terms:
    """A token's advantage is log p_teacher - log p_policy, which descends the reverse KL."""
    advantage = tokens.ref_logprob - tokens.old_logprob
    return clipped(replace(tokens, advantage=advantage))
