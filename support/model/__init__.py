"""Models: loading and sharding, chat templates, action syntax, kernels, ranks and memory."""
