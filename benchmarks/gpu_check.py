"""Does nanocapo work on this machine's GPUs, and how fast? It needs no network: weights are random.

    make gpu-check
    python benchmarks/gpu_check.py [--shapes 0.5B 3B] [--device cuda]

Each check prints its figures or its error, and the others go on. See docs/hardware.md.
"""

import argparse
import functools
import gc
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from unittest.mock import patch

sys.path.insert(0, str(Path(__file__).parents[1]))

import torch
import transformers
import workloads

from nanocapo import attention, capo, distributed, train, tree
from nanocapo.chat import ReplyText
from nanocapo.config import Config
from nanocapo.learner import Learner, load_policy
from nanocapo.model import compute_dtype, decoder_layers, load_model, tiny_model
from nanocapo.runtime import LocalModel, Runtime
from nanocapo.sampler import Request
from nanocapo.storage import HOME, read_rows

# Layers, width, MLP units, query heads, KV heads, vocabulary. The first two are Qwen2.5's.
SHAPES = {
    "0.5B": (24, 896, 4864, 14, 2, 151936),
    "3B": (36, 2048, 11008, 16, 2, 151936),
    "tiny": (2, 64, 128, 4, 2, 768),
}
# The smoke config's RL stage, trained again in other ways.
VARIANTS = {
    "LoRA, with activation checkpointing": [
        "stages.rl.lora={rank: 4}",
        "stages.rl.optim.activation_checkpointing=true",
    ],
    "a critic, with CAPO layers": ["stages.rl.critic={lr: 1e-4}", "stages.rl.capo.mode=layers"],
}
ROWS, PROMPT, REPLY = 32, 400, 96  # of the decode check
PARITY = {"fp32": 1e-3, "bf16": 0.1}  # the largest mean gap in log-probs, and relative error of the gradient


def save_random_model(shape: str, folder: Path, device: torch.device) -> str:
    layers, width, units, heads, kv_heads, vocabulary = SHAPES[shape]
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_model())
    config = transformers.Qwen2Config(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=units,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        tie_word_embeddings=True,
        eos_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(0)
    with device:
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def seconds(work: Callable[[], object]) -> float:
    """Of the second run: the first loads kernels and grows the allocator."""
    for _ in range(2):
        start = time.perf_counter()
        work()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
    return time.perf_counter() - start


def kernel_parity(config: Config, flash: bool) -> str:
    """Tree attention against separate sequences through stock attention in fp32."""
    device = distributed.pick_device(config.device)
    calls = []
    for number in range(4):
        prompt = workloads.ids(300, "shared") + workloads.ids(150 + number, number // 2)  # past flash's tiles
        calls.append(workloads.as_call(prompt, workloads.ids(12, number)))

    results = []
    for engine, dtype in (("tree", compute_dtype(config)), ("hf", torch.float32)):
        model = load_model(config.model, engine, dtype).to(device)
        with patch.object(attention, "has_flash", lambda q: flash):
            packs = tree.pack_calls(calls, config.memory, engine)
            logprobs = torch.cat([tree.token_logprobs(model, pack, engine)[0] for pack in packs])
        first_keys = decoder_layers(model)[0].self_attn.k_proj.weight
        [gradient] = torch.autograd.grad(logprobs.sum(), first_keys)
        results.append((logprobs.detach(), gradient.float()))

    (ours, our_gradient), (stock, stock_gradient) = results
    gap = (ours - stock).abs().mean().item()
    error = ((our_gradient - stock_gradient).norm() / stock_gradient.norm()).item()
    figures = f"log-probs differ by {gap:.1e}, the gradient by {error:.1e}"
    assert gap < PARITY[config.precision] and error < PARITY[config.precision], figures
    return figures


def graph_against_eager(config: Config) -> str:
    """Greedy replies of several lengths, so that rows leave the batch and more than one shape is captured."""
    results = []
    for graphs in (False, True):
        model = LocalModel(config.model, config.model_copy(update={"cuda_graphs": graphs}))
        requests = []
        for row in range(12):
            prompt = workloads.ids(50 + row, row)
            requests.append(Request(prompt, ReplyText(model.chat), max_tokens=3 * row + 2))
        model.generate(requests)
        results.append([request.reply.ids for request in requests])
    assert results[0] == results[1], "the tokens differ"
    return f"the same {sum(map(len, results[0]))} tokens"


def decode_rate(config: Config) -> float:
    """Tokens a second, without the prefill. With graphs, the time to capture them is included."""
    prompts = [workloads.ids(PROMPT, row // workloads.GROUP) for row in range(ROWS)]
    model = LocalModel(config.model, config)

    def sample(length: int) -> None:
        workloads.sample(model, prompts, length)
        model.clear()

    prefill = seconds(functools.partial(sample, 1))
    return ROWS * REPLY / (seconds(functools.partial(sample, 1 + REPLY)) - prefill)


def decoding(config: Config) -> str:
    ways: dict[str, dict] = {"eager": {}, "generate": {"engine": "hf"}}
    if config.device == "cuda":
        ways = {"graphs": {"cuda_graphs": True}} | ways
    rates = {name: decode_rate(config.model_copy(update=changes)) for name, changes in ways.items()}

    # A step must at least read every weight once. A copy reads and writes, so it moves twice its size.
    weights = torch.nn.utils.parameters_to_vector(LocalModel(config.model, config).model.parameters())
    copy = seconds(functools.partial(torch.empty_like(weights).copy_, weights))
    rates["the bandwidth limit"] = ROWS / (copy / 2)
    figures = ", ".join(f"{name} {rate:,.0f}" for name, rate in rates.items())
    return f"tokens a second on {ROWS} rows: {figures}"


def capo_step(config: Config) -> str:
    """16 three-turn episodes, sampled and then trained on."""
    config = Config(**config.model_dump() | {"capo": {"mode": "units"}})
    runtime = Runtime(config, training=True)
    policy = runtime.policy

    def play() -> list:
        sample = functools.partial(workloads.sample, policy, length=workloads.REPLY)
        calls = workloads.three_turns(2, sample)
        policy.clear()
        return workloads.scored(calls)

    routing = capo.probe(policy.model, policy.engine, play(), config)
    learner = Learner(load_policy(config, policy.engine, routing), config)
    metrics = {}

    def step() -> None:
        metrics.update(train.update(runtime, learner, None, routing, play(), step=1))
        learner.copy_to(policy.model)

    sum(learner.logprobs(tree.Pack())).sum().backward()  # the padding of a rank that has run out of packs
    assert not any(weight.grad.any() for weight in learner.parameters.values()), "padding has a gradient"
    learner.optimizer.zero_grad()

    figures = f"{seconds(step):.1f} s, sampler gap {metrics['sampler_gap']:.1e}"
    if config.device == "cuda":
        figures += f", peak {torch.cuda.max_memory_allocated() / 1e9:.1f} GB"
    assert metrics["sampler_gap"] < 0.05 and metrics["grad_norm"] > 0, figures
    return figures


def whole_run(device: str, out: Path, *overrides: str) -> str:
    """train.py under torchrun: FSDP, the ranks' collectives, a checkpoint, the export and the evaluation."""
    count = torch.cuda.device_count() if device == "cuda" else 1
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={count}",
    ]
    script = [
        str(HOME.parent / "train.py"),
        "--config=smoke",
        f"out={out}",
        f"device={device}",
        "precision=bf16",
        *overrides,
    ]
    # Its errors and warnings are shown as they come, so that a run that hangs has said why.
    subprocess.run([sys.executable, *torchrun, *script], stdout=subprocess.DEVNULL, timeout=240, check=True)
    gap = max(row.get("sampler_gap", 0.0) for row in read_rows(out / "metrics.jsonl"))
    assert gap < 0.05, f"sampler gap {gap:.1e}"
    return f"{count} ranks, sampler gap {gap:.1e}"


def passes(name: str, check: Callable[..., str], *arguments: object) -> bool:
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    try:
        print(f"{name}: {check(*arguments)}", flush=True)
    except Exception:  # a borrowed machine's minutes are few: learn all that is wrong in one run
        print(f"{name}: FAILED\n{traceback.format_exc()}", flush=True)
        return False
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description="Check and time nanocapo on random weights, offline.")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["0.5B", "3B"])
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    args = parser.parse_args()
    on_gpu = args.device == "cuda"
    if on_gpu and not torch.cuda.is_available():
        sys.exit("error: there is no CUDA device; to try this script itself, pass --device cpu --shapes tiny")
    machine = torch.cuda.get_device_name() if on_gpu else "CPU"
    print(f"{machine}, torch {torch.__version__}, transformers {transformers.__version__}", flush=True)

    results = []
    with tempfile.TemporaryDirectory() as scratch, distributed.joined(args.device):
        run = Path(scratch, "run")
        results.append(passes("smoke config", whole_run, args.device, run))
        for number, (name, overrides) in enumerate(VARIANTS.items()):
            reuse = ["--from-stage=rl", f"--from-run={run}", *overrides]
            results.append(passes(name, whole_run, args.device, Path(scratch, f"run-{number}"), *reuse))
        for shape in args.shapes:
            model = save_random_model(shape, Path(scratch, shape), distributed.pick_device(args.device))
            bf16 = Config(model=model, device=args.device, precision="bf16")
            if shape == args.shapes[0]:
                fp32 = bf16.model_copy(update={"precision": "fp32"})
                results.append(passes(f"{shape} SDPA, fp32", kernel_parity, fp32, False))
                results.append(passes(f"{shape} SDPA, bf16", kernel_parity, bf16, False))
                if on_gpu:
                    kernel = "flash-attn" if attention.flash_attn_2() else "varlen_attn"
                    results.append(passes(f"{shape} {kernel}", kernel_parity, bf16, True))
                    results.append(passes(f"{shape} graph against eager", graph_against_eager, bf16))
            results.append(passes(f"{shape} decoding", decoding, bf16))
            results.append(passes(f"{shape} CAPO step", capo_step, bf16))
    sys.exit(0 if all(results) else "error: a check failed; its traceback is above")


if __name__ == "__main__":
    main()
