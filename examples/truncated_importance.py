"""A loss: truncated importance sampling, for a sampler that rounds differently from the trainer.

python train.py --config quickstart stages.rl.loss=examples/truncated_importance.py:loss
"""

from nanocapo.losses import Terms, Tokens, clipped


def loss(tokens: Tokens, cap: float = 2.0) -> Terms:
    """The usual loss, with each token weighed by min(p_trainer / p_sampler, cap)."""
    assert tokens.sampler_logprob is not None
    ratio = (tokens.old_logprob - tokens.sampler_logprob).exp()  # no gradient flows through either
    terms, metrics = clipped(tokens)
    return terms * ratio.clamp(max=cap), metrics | {"truncated": (ratio > cap).float()}
