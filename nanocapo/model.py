"""Stock transformers models: finding one, choosing its engine, loading it, and saving it once trained."""

import contextlib
import copy
import hashlib
import json
import math
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
import transformers
from filelock import FileLock
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from torch import Tensor, nn

from nanocapo.actions import tool_call
from nanocapo.attention import KVPool
from nanocapo.chat import ChatFormat
from nanocapo.config import Config, Memory, stage_folder, stage_named, stage_settings
from nanocapo.data.toy import make_world
from nanocapo.distributed import device_type
from nanocapo.errors import UserError, require
from nanocapo.records import Call
from nanocapo.storage import cache_folder, digest, file_stamps, read_json, replacing
from nanocapo.tree import model_inputs, pack_calls, token_logprobs

# The tests check these families on the tree engine. Any other is tried before it gets that engine.
TREE_FAMILIES = ("llama", "qwen2", "qwen3", "mistral", "granite", "olmo2", "smollm3", "gemma")


def locate(name: str, config: Config) -> str:
    """What `from_pretrained` takes for a model name in a config."""
    if name == "tiny":
        return str(tiny_model())
    if stage := stage_named(name):
        folder = Path(config.out) / stage / "model"
        if not folder.is_dir():
            raise UserError(f"{folder} does not exist; train that stage first")
        return str(folder)
    folder = Path(name)
    if (folder / "checkpoint.json").is_file():
        return str(_exported_checkpoint(folder))
    whole_weights = [*folder.glob("model*.safetensors"), *folder.glob("pytorch_model*.bin")]
    is_whole = whole_weights and (folder / "config.json").is_file()
    if (folder / "adapter_config.json").is_file() and not is_whole:
        return str(_merged_adapter(folder))
    return name


def _exported_checkpoint(checkpoint: Path) -> Path:
    """A whole model in the cache: the stage's starting one, with a checkpoint's weights put in."""
    folder = cache_folder() / "checkpoints" / digest(file_stamps([checkpoint.resolve()]))
    with FileLock(f"{folder}.lock"):
        if folder.exists():
            return folder
        stored = dcp.FileSystemReader(checkpoint).read_metadata().state_dict_metadata
        weights = {}  # a parameter's state is its weight and Adam's moments
        for key, entry in stored.items():
            if key.startswith("policy.") and key.endswith(".weight"):
                weights[key] = torch.empty(entry.size)  # type: ignore[union-attr]
        with warnings.catch_warnings(action="ignore"):  # it warns that one process is not distributed
            dcp.load(weights, checkpoint_id=checkpoint, no_dist=True)
        trained = {key.removeprefix("policy.").removesuffix(".weight"): x for key, x in weights.items()}
        with replacing(folder) as partial:
            save_model(trained, stage_settings(checkpoint), partial, stage_folder(checkpoint))
    return folder


def _merged_adapter(adapter: Path) -> Path:
    """A whole model in the cache: a LoRA adapter's base, with the adapter applied."""
    peft = require("peft", "lora")
    base = str(_pretrained(peft.PeftConfig, str(adapter)).base_model_name_or_path)
    both = [*adapter.iterdir(), *Path(base).glob("*")]  # a base on the hub has no files here
    stamps = file_stamps(file.resolve() for file in both if file.is_file())
    folder = cache_folder() / "adapted" / digest(stamps)
    with FileLock(f"{folder}.lock"):
        if folder.exists():
            return folder
        model = load_model(base, "hf", torch.float32)
        head = model.get_output_embeddings()
        # An adapter on a tied head must not reach the embeddings.
        head.weight = nn.Parameter(head.weight.clone())
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("error", "Found missing adapter keys")
                adapted = peft.PeftModel.from_pretrained(model, adapter)
        except (UserWarning, ValueError, RuntimeError) as error:
            cause = " ".join(str(error).split())[:160]
            raise UserError(f"the adapter {adapter} does not fit {base} ({cause}); save it again") from None
        model = adapted.merge_and_unload()
        head, embeddings = model.get_output_embeddings(), model.get_input_embeddings()
        model.config.tie_word_embeddings = torch.equal(head.weight, embeddings.weight)
        model.tie_weights()
        has_tokenizer = (adapter / "tokenizer_config.json").exists()
        with replacing(folder) as partial:
            _export(model, str(adapter if has_tokenizer else base), partial)
    return folder


def _pretrained(kind: Any, path: str, **options: Any) -> Any:
    try:
        return kind.from_pretrained(path, **options)
    except StrictDataclassError as error:
        cause = " ".join(str(error).split())
        raise UserError(f"cannot load model {path} ({cause}); correct its config.json") from None
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        cause = str(error).strip().splitlines()[0]
        raise UserError(f"cannot load model {path} ({cause}); give a hub name or a model's folder") from None


def load_config(path: str) -> Any:
    return _pretrained(transformers.AutoConfig, path)


def load_chat(path: str, config: Config) -> ChatFormat:
    shape = load_config(path)
    sources = [shape, shape.get_text_config()]
    with contextlib.suppress(OSError):  # a generation config is optional
        sources.append(transformers.GenerationConfig.from_pretrained(path))
    end_ids: list[Any] = []
    for source in sources:
        ids = getattr(source, "eos_token_id", None)
        end_ids += ids if isinstance(ids, list) else [ids]
    return ChatFormat(_pretrained(transformers.AutoTokenizer, path), end_ids, config.template)


def choose_engine(path: str, setting: str) -> tuple[str, str]:
    """The engine, and why."""
    if setting == "hf":
        return "hf", "as configured"
    shape = load_config(path).get_text_config()
    layer_types = set(getattr(shape, "layer_types", None) or [])
    window = getattr(shape, "sliding_window", None) or getattr(shape, "attention_chunk_size", None)
    has_window = window and window < getattr(shape, "max_position_embeddings", math.inf)
    if layer_types - {"full_attention"} or (has_window and not layer_types):
        obstacle = "it has sliding-window or recurrent layers"
    elif getattr(shape, "attn_logit_softcapping", None):
        obstacle = "it soft-caps attention scores"
    elif unscaled_length(shape) < math.inf:
        obstacle = "its positions are scaled by the length of the whole batch"
    elif shape.model_type not in TREE_FAMILIES and not _passes_trial(shape):
        obstacle = "a small model of its kind gave other log-probs with tree attention"
    else:
        return "tree", "the model has plain causal attention"
    if setting == "tree":
        raise UserError(f"the tree engine cannot run {path}: {obstacle}; set engine=hf")
    return "hf", obstacle


def unscaled_length(shape: Any) -> float:
    """Past this many tokens, a model with this config scales all positions by its batch's longest row."""
    shape = shape.get_text_config()
    rope = getattr(shape, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return rope["original_max_position_embeddings"]
    return shape.max_position_embeddings if rope.get("rope_type") == "dynamic" else math.inf


@torch.no_grad()
def _passes_trial(shape: Any) -> bool:
    """Whether two calls that branch get stock attention's log-probs, in training and through a KV pool."""
    prompt = [5, 6, 7, 8]
    replies = [[9, 10, 11, 12], [13, 14, 15]]
    calls = [Call("", "", None, [], prompt_ids=prompt, sampled_ids=reply) for reply in replies]
    [pack] = pack_calls(calls, Memory())
    try:
        model = _small_random_model(shape)
        expected = []
        for reply in replies:
            logits = model(torch.tensor([prompt + reply]), use_cache=False).logits
            logp = logits[0, len(prompt) - 1 : -1].log_softmax(-1)
            expected += logp[range(len(reply)), reply].tolist()

        model.set_attn_implementation("tree")
        found = token_logprobs(model, pack, "tree")[0].tolist()
        pool = KVPool(len(pack.trie))
        for run in pack.runs:
            logits = model(**model_inputs([run], model.device, pool)).logits[0, -1]
        found.append(logits.log_softmax(-1)[replies[-1][-1]].item())
    except Exception:  # an architecture that the tree cannot run may fail in any way
        return False
    expected.append(expected[-1])
    return torch.allclose(torch.tensor(found), torch.tensor(expected), atol=1e-3, rtol=0)


def _small_random_model(shape: Any) -> Any:
    """Of this architecture. Heads keep their width, since rotary settings depend on it."""
    small = copy.deepcopy(shape)
    heads = shape.num_attention_heads
    head_dim = getattr(shape, "head_dim", None) or shape.hidden_size // heads
    sizes = {
        "vocab_size": 64,
        "num_hidden_layers": min(shape.num_hidden_layers, 4),
        "layer_types": (getattr(shape, "layer_types", None) or [])[:4] or None,
        "hidden_size": 2 * head_dim,
        "num_attention_heads": 2,
        "num_key_value_heads": 2 if getattr(shape, "num_key_value_heads", heads) == heads else 1,
        "intermediate_size": 16,
        "moe_intermediate_size": 16,
        "shared_expert_intermediate_size": 16,
        "initializer_range": head_dim**-0.5,  # large enough for attention to matter
        "pad_token_id": None,
    }
    small.update({name: value for name, value in sizes.items() if hasattr(small, name)})
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        kind = transformers.AutoModelForCausalLM
        return kind.from_config(small, dtype=torch.float32, attn_implementation="eager").eval()


def compute_dtype(config: Config) -> torch.dtype:
    """bf16 where it is the faster of the two."""
    if config.precision != "auto":
        return torch.bfloat16 if config.precision == "bf16" else torch.float32
    if device_type(config.device) == "cuda":  # a dry run may be on a machine with no GPU
        faster = not torch.cuda.is_available() or torch.cuda.is_bf16_supported(including_emulation=False)
    else:  # Intel's cores run AVX-512's bf16 products at half their fp32 rate, and gain only from AMX
        chip = torch.cpu.get_capabilities()
        faster = bool(chip.get("amx_bf16") or (chip.get("avx512_bf16") and "Intel" not in chip["cpu_name"]))
    return torch.bfloat16 if faster else torch.float32


def load_model(path: str, engine: str, dtype: torch.dtype) -> Any:
    """On the CPU, in eval mode for good: dropout would part the trainer's log-probs from the sampler's."""
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each shape, and ours seldom repeat
    options = {"dtype": dtype, "attn_implementation": "tree" if engine == "tree" else None}
    model, report = _pretrained(transformers.AutoModelForCausalLM, path, output_loading_info=True, **options)
    if missing := sorted(report["missing_keys"]):  # transformers fills them with random numbers
        unused = sorted(report["unexpected_keys"])
        hint = f"it has {unused[0]} and others like it; rename them" if unused else "save it again, whole"
        raise UserError(f"{path} lacks {len(missing)} weights, such as {missing[0]}; {hint}")
    return model.eval()


def decoder_layers(model: Any) -> nn.ModuleList:
    """Of the language model, where there is a vision tower too."""
    lists = [module for module in model.get_decoder().modules() if isinstance(module, nn.ModuleList)]
    depth = model.config.get_text_config().num_hidden_layers
    return next((layers for layers in lists if len(layers) == depth), None) or max(lists, key=len)


def add_adapters(model: Any, config: Config) -> Any:
    """Put LoRA adapters into `model`, in place, and return peft's wrapper around it."""
    assert config.lora
    peft = require("peft", "lora")
    targets = ["gate_proj", "up_proj", "down_proj"] if config.capo.by_units else "all-linear"
    settings = peft.LoraConfig(r=config.lora.rank, lora_alpha=config.lora.alpha, target_modules=targets)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(config.seed)  # every rank must start from the same A
        return peft.get_peft_model(model, settings).eval()


@contextlib.contextmanager
def without_adapters(model: Any) -> Iterator[None]:
    """Under LoRA, the base weights are the stage's starting model."""
    layers = [module for module in model.modules() if hasattr(module, "lora_A")]
    try:
        for layer in layers:
            layer.enable_adapters(False)
        yield
    finally:
        for layer in layers:
            layer.enable_adapters(True)


def save_model(trained: dict[str, Tensor], config: Config, folder: Path, stage: Path | None = None) -> float:
    """Write the starting model with `trained` put in and adapters merged. All else is kept bit for bit.

    It gives the share of the change that survives in the compute dtype.
    """
    start = locate(config.model, config)
    model = load_model(start, "hf", torch.float32)
    if stage and (config.lora or config.capo.by_units):  # the frozen weights are in no checkpoint
        check_start(model, config, stage)
    before = torch.cat(_weight_samples(model))
    adapted = config.lora and add_adapters(model, config)
    model.load_state_dict(trained, strict=False)
    if adapted:
        model = adapted.merge_and_unload()
    _export(model, start, folder)

    # A model that was published in bf16 starts on that format's grid, so a change of under half a step
    # rounds back to the start. Sampler and trainer then agree on the old weights, and no metric shows it.
    after = torch.cat(_weight_samples(model))
    change = (after - before).double()
    rounded_change = after.bfloat16().double() - before.bfloat16().double()
    if compute_dtype(config) != torch.bfloat16 or not change.any():
        return 1.0
    return float(rounded_change @ change / (change @ change))


def _export(model: Any, tokenizer_path: str, folder: Path) -> None:
    try:
        model.generation_config.validate(strict=True)
    except ValueError:  # many models ship sampling settings without do_sample, which saving refuses
        model.generation_config.do_sample = True
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(tokenizer_path).save_pretrained(folder)

    # Many servers run transformers 4, which would silently use its default rotary settings.
    shape = json.loads((folder / "config.json").read_text())
    for part in (shape, shape.get("text_config") or {}):
        rope = part.get("rope_parameters") or {}
        if "sliding_attention" in rope:  # each kind of layer has its own
            part["rope_local_base_freq"] = rope["sliding_attention"].get("rope_theta")
        rope = rope.get("full_attention", rope)
        part |= {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
        if rope.get("rope_type", "default") != "default":
            part["rope_scaling"] = {key: value for key, value in rope.items() if key != "rope_theta"}
    (folder / "config.json").write_text(json.dumps(shape, indent=2))
    words = json.loads((folder / "tokenizer_config.json").read_bytes())
    if words["tokenizer_class"] == "TokenizersBackend":
        words["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(words.get("extra_special_tokens"), list):
        words["additional_special_tokens"] = words.pop("extra_special_tokens")
    (folder / "tokenizer_config.json").write_text(json.dumps(words, indent=2))


def check_start(model: Any, config: Config, stage: Path) -> None:
    """A stage's frozen weights, KL reference and frozen roles are all read from its starting model."""
    if (stage / "start.json").exists() and read_json(stage / "start.json")["fingerprint"] != fingerprint(
        model
    ):
        raise UserError(
            f"{config.model} no longer holds the weights that stage {stage.name} started from; "
            f"put them back, or pass --from-stage {stage.name} to train it again"
        )


def fingerprint(model: Any) -> str:
    """A hash of a sample of each weight. It is the same in bf16 and fp32, with or without adapters."""
    hashed = hashlib.sha256()
    for sample in _weight_samples(model):
        hashed.update(sample.bfloat16().float().cpu().numpy().tobytes())
    return hashed.hexdigest()[:16]


def _weight_samples(model: Any) -> list[Tensor]:
    """About 4,096 numbers of each weight. Stored fingerprints depend on which."""
    samples = []
    for name, weight in sorted(model.named_parameters(), key=lambda item: item[0]):
        if "lora_" not in name:
            stride = weight.numel() // 4096 | 1  # odd, so that they are not all of one column
            samples.append(weight.detach().flatten()[::stride])
    return samples


# `model: tiny`: a two-layer Llama with random weights and its own tokenizer, made offline in a second.

TINY_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def tiny_model() -> Path:
    folder = cache_folder() / "tiny-1"  # change the number with the model
    with FileLock(f"{folder}.lock"):
        if folder.exists():
            return folder
        tokenizer = _tiny_tokenizer()
        shape = transformers.LlamaConfig(
            vocab_size=len(tokenizer),
            num_hidden_layers=2,
            hidden_size=64,
            intermediate_size=128,
            num_attention_heads=4,
            num_key_value_heads=2,
            max_position_embeddings=16384,
            bos_token_id=None,
            eos_token_id=tokenizer.eos_token_id,
        )
        with replacing(folder) as partial, torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            tokenizer.save_pretrained(partial)
            transformers.LlamaForCausalLM(shape).save_pretrained(partial)
    return folder


def _tiny_tokenizer() -> Any:
    """Byte-level BPE, fitted so that the toy world and the action syntax take few tokens."""
    passages, questions = make_world(size=10)
    syntax = [
        tool_call("delegate", agent="researcher", task="X"),
        tool_call("finish", answer="X"),
        *(f"<{tag}>X</{tag}>" for tag in ("think", "search", "information", "answer", "query")),
        "<important_info>[1]</important_info>",
        "<search_complete>True</search_complete>",
        *["system\n", "user\n", "assistant\n", "Memory Question"],
    ]
    texts = [row["text"] for row in passages] + [row["question"] for row in questions["train"]] + syntax * 50
    tokenizer = Tokenizer(models.BPE())
    # Only names, digits and actions are split off. The JSON between them becomes single tokens, which a
    # model this small learns in a second.
    apart = pre_tokenizers.Split(Regex(r"[A-Z][a-z]*|\d|delegate|finish"), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([apart, as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    special = ["<|im_start|>", "<|im_end|>"]
    fit = trainers.BpeTrainer(
        vocab_size=768, initial_alphabet=alphabet, special_tokens=special, show_progress=False
    )
    tokenizer.train_from_iterator(texts, fit)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|im_end|>", chat_template=TINY_TEMPLATE
    )
