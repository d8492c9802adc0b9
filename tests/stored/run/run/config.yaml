version: 1
stages:
  warm:
    out: run
    seed: 0
    model: start
    reference: null
    engine: auto
    device: auto
    precision: fp32
    cuda_graphs: false
    template: {}
    data:
      train: train.csv
      valid: null
      test: test.csv
      corpus: null
      columns: {}
      split:
        valid: 0.0
        test: 0.0
      sample: null
      seed: 0
      chunk_words: 100
    retriever:
      kind: bm25
      index: null
      encoder: intfloat/e5-base-v2
      query_prefix: null
      passage_prefix: null
      pooling: mean
      max_tokens: 256
      factory: Flat
      reranker: null
      rerank_depth: 20
      title_depth: null
      mention_weight: 1.0
      url: null
      timeout: 30.0
      retries: 2
      batch: 64
      concurrent: false
      extra_body: {}
    roles:
      agent:
        served_by: policy
        model: null
        url: null
        api_key_env: null
        temperature: 0.0
        max_tokens: null
        timeout: 120.0
        retries: 3
        concurrency: 16
        extra_body: {}
        tools: []
      central:
        served_by: policy
        model: null
        url: null
        api_key_env: null
        temperature: 0.0
        max_tokens: null
        timeout: 120.0
        retries: 3
        concurrency: 16
        extra_body: {}
        tools: []
      searcher:
        served_by: policy
        model: null
        url: null
        api_key_env: null
        temperature: 0.0
        max_tokens: null
        timeout: 120.0
        retries: 3
        concurrency: 16
        extra_body: {}
        tools: []
      researcher:
        served_by: frozen
        model: null
        url: null
        api_key_env: null
        temperature: 0.0
        max_tokens: null
        timeout: 120.0
        retries: 3
        concurrency: 16
        extra_body: {}
        tools: []
      reporter:
        served_by: frozen
        model: null
        url: null
        api_key_env: null
        temperature: 0.0
        max_tokens: null
        timeout: 120.0
        retries: 3
        concurrency: 16
        extra_body: {}
        tools: []
      generator:
        served_by: frozen
        model: null
        url: null
        api_key_env: null
        temperature: 0.0
        max_tokens: null
        timeout: 120.0
        retries: 3
        concurrency: 16
        extra_body: {}
        tools: []
    budget:
      context: 4096
      reply: 8
      observation: 512
    harness:
      name: direct
    reward:
      name: f1
    tasks:
      name: shuffled
    advantage:
      name: grpo
    loss:
      name: clipped
    kind: sft
    steps: 2
    batch_size: 2
    group_size: 4
    refills: 0
    process_weight: 0.1
    max_void_rate: 0.5
    sampling:
      temperature: 1.0
      top_p: 1.0
      top_k: 0
    optim:
      lr: 0.01
      warmup: 0
      decay: constant
      betas:
      - 0.9
      - 0.999
      weight_decay: 0.0
      clip: 1.0
      minibatches: 1
      epochs: 1
      average: token
      activation_checkpointing: false
    capo:
      mode: 'off'
      denominator: shared
      keep: 0.25
      strength: 0.2
      measure_every: 1
      probe_rollouts: 2
      probe_min_episodes: 4
      probe_max_episodes: 32
      probe_reward: 0.0
      file: null
      rule: null
      routes:
      - args
      - action
      labels: null
    critic: null
    overlong: null
    lora: null
    demonstrations:
      teacher:
        name: scripted
      tasks: null
      samples: 1
      min_reward: null
      rounds: 1
      file: null
    memory:
      pack_nodes: 2048
      pack_positions: 1024
      pack_keys: 32768
      pack_whole_episodes: false
      pool_tokens: 32768
      decode_keys: 65536
      episodes: 128
      huge_pages: true
      release_every: 0
    eval:
      every: 0
      judge: false
    checkpoints:
      every: 50
      keep: 1
    wandb: null
  rl:
    out: run
    seed: 0
    model: stage:warm
    reference: null
    engine: auto
    device: auto
    precision: fp32
    cuda_graphs: false
    template: {}
    data:
      train: train.csv
      valid: null
      test: test.csv
      corpus: null
      columns: {}
      split:
        valid: 0.0
        test: 0.0
      sample: null
      seed: 0
      chunk_words: 100
    retriever:
      kind: bm25
      index: null
      encoder: intfloat/e5-base-v2
      query_prefix: null
      passage_prefix: null
      pooling: mean
      max_tokens: 256
      factory: Flat
      reranker: null
      rerank_depth: 20
      title_depth: null
      mention_weight: 1.0
      url: null
      timeout: 30.0
      retries: 2
      batch: 64
      concurrent: false
      extra_body: {}
    roles:
      agent:
        served_by: policy
        model: null
        url: null
        api_key_env: null
        temperature: 0.0
        max_tokens: null
        timeout: 120.0
        retries: 3
        concurrency: 16
        extra_body: {}
        tools: []
      central:
        served_by: policy
        model: null
        url: null
        api_key_env: null
        temperature: 0.0
        max_tokens: null
        timeout: 120.0
        retries: 3
        concurrency: 16
        extra_body: {}
        tools: []
      searcher:
        served_by: policy
        model: null
        url: null
        api_key_env: null
        temperature: 0.0
        max_tokens: null
        timeout: 120.0
        retries: 3
        concurrency: 16
        extra_body: {}
        tools: []
      researcher:
        served_by: frozen
        model: null
        url: null
        api_key_env: null
        temperature: 0.0
        max_tokens: null
        timeout: 120.0
        retries: 3
        concurrency: 16
        extra_body: {}
        tools: []
      reporter:
        served_by: frozen
        model: null
        url: null
        api_key_env: null
        temperature: 0.0
        max_tokens: null
        timeout: 120.0
        retries: 3
        concurrency: 16
        extra_body: {}
        tools: []
      generator:
        served_by: frozen
        model: null
        url: null
        api_key_env: null
        temperature: 0.0
        max_tokens: null
        timeout: 120.0
        retries: 3
        concurrency: 16
        extra_body: {}
        tools: []
    budget:
      context: 4096
      reply: 8
      observation: 512
    harness:
      name: direct
    reward:
      name: reward.py:varied
    tasks:
      name: shuffled
    advantage:
      name: grpo
    loss:
      name: clipped
    kind: rl
    steps: 2
    batch_size: 2
    group_size: 2
    refills: 0
    process_weight: 0.1
    max_void_rate: 0.5
    sampling:
      temperature: 1.0
      top_p: 1.0
      top_k: 0
    optim:
      lr: 0.01
      warmup: 0
      decay: constant
      betas:
      - 0.9
      - 0.999
      weight_decay: 0.0
      clip: 1.0
      minibatches: 1
      epochs: 1
      average: token
      activation_checkpointing: false
    capo:
      mode: random
      denominator: shared
      keep: 0.25
      strength: 0.2
      measure_every: 1
      probe_rollouts: 2
      probe_min_episodes: 4
      probe_max_episodes: 32
      probe_reward: 0.0
      file: null
      rule: null
      routes:
      - args
      - action
      labels: null
    critic:
      lr: 0.01
      gamma: 1.0
      lam: 1.0
      value_clip: 0.5
      kl: 0.0
      whiten: true
    overlong: null
    lora: null
    demonstrations:
      teacher:
        name: scripted
      tasks: null
      samples: 1
      min_reward: 1.0
      rounds: 1
      file: null
    memory:
      pack_nodes: 2048
      pack_positions: 1024
      pack_keys: 32768
      pack_whole_episodes: false
      pool_tokens: 32768
      decode_keys: 65536
      episodes: 128
      huge_pages: true
      release_every: 0
    eval:
      every: 0
      judge: false
    checkpoints:
      every: 50
      keep: 1
    wandb: null
