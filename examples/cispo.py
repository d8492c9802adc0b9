"""CISPO (arXiv 2506.13585), on the tokens of highest entropy alone (arXiv 2506.01939).

    python train.py --config smoke loss.name=examples/cispo.py:cispo loss.share=0.2

`tokens` is one pack, so a statistic of it would change with memory.pack_positions. `minibatch` is all packs.
"""

from nanocapo.losses import Terms, Tokens


def cispo(tokens: Tokens, minibatch: Tokens, clip_high: float = 4.0, share: float = 1.0) -> Terms:
    """-min(r, 1 + clip_high) A log p, with no gradient through r: a clipped token still learns."""
    ratio = (tokens.logprob - tokens.old_logprob).exp().detach()
    terms = -ratio.clamp(max=1 + clip_high) * tokens.advantage * tokens.logprob
    threshold = minibatch.entropy.quantile(1 - share)
    kept = tokens.entropy >= threshold - 1e-5  # tokens after one prefix tie, but for each pack's rounding
    return terms * kept, {"tokens_kept": kept.float()}
