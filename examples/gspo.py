"""A loss: GSPO (arXiv 2507.18071) clips one ratio a reply, the geometric mean of its tokens' ratios.

python train.py --config quickstart stages.rl.loss=examples/gspo.py:gspo stages.rl.optim.minibatches=2
"""

import torch

from nanocapo.losses import Terms, Tokens


def gspo(tokens: Tokens, clip_low: float = 3e-4, clip_high: float = 4e-4) -> Terms:
    _, call, lengths = tokens.call.unique(return_inverse=True, return_counts=True)
    log_ratio = tokens.logprob - tokens.old_logprob  # [T]
    mean = log_ratio.new_zeros(len(lengths)).index_add(0, call, log_ratio) / lengths  # [calls]
    # The reply's ratio in value, with each token's own gradient: CAPO can then still part the routes.
    ratio = (mean[call].detach() + log_ratio - log_ratio.detach()).exp()
    plain = -ratio * tokens.advantage
    limited = -ratio.clamp(1 - clip_low, 1 + clip_high) * tokens.advantage
    return torch.maximum(plain, limited), {"clip_fraction": (limited > plain).float()}
