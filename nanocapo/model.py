"""Loading, sharding and saving stock transformers models."""

import contextlib
import functools
import hashlib
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from filelock import FileLock
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint
from transformers.utils import find_adapter_config_file

from nanocapo import cpu, distributed
from nanocapo.chat import ChatFormat
from nanocapo.config import Config, Lora, stage_named
from nanocapo.engine import _rounding
from nanocapo.engine._critic import ValueModel
from nanocapo.engine._parity import declared_obstacle, tried_obstacle
from nanocapo.engine._swaps import for_training, training_kernels
from nanocapo.errors import UserError, require
from nanocapo.storage import cache_folder, digest, file_stamps, replacing
from nanocapo.tiny import tiny_model

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

# The tests check these families on the tree engine. Any other gets a parity check when it is loaded.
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
    if Path(name, "adapter_config.json").is_file() and not _holds_whole_model(Path(name)):
        return str(_merged_adapter(Path(name)))
    return name


def _holds_whole_model(folder: Path) -> bool:
    weights = [*folder.glob("model*.safetensors"), *folder.glob("pytorch_model*.bin")]
    return bool(weights) and (folder / "config.json").is_file()


def _locate_for_training(config: Config) -> str:
    """To whole weights with an adapter beside them, transformers attaches it, and freezes them."""
    path = locate(config.model, config)
    if find_adapter_config_file(path):
        raise UserError(
            f"{path} holds an adapter, and whole weights that may already include it; "
            "give a folder with only the one or the other"
        )
    return path


def _merged_adapter(adapter: Path) -> Path:
    """A whole model in the cache: a LoRA adapter's base, with the adapter applied."""
    peft = require("peft", "lora")
    base = _pretrained(peft.PeftConfig, str(adapter)).base_model_name_or_path
    both = [*adapter.iterdir(), *Path(str(base)).glob("*")]  # a base on the hub has no files here
    stamps = file_stamps(file.resolve() for file in both if file.is_file())
    folder = cache_folder() / "merged" / digest(stamps)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            try:
                with warnings.catch_warnings():
                    warnings.filterwarnings("error", "Found missing adapter keys")
                    adapted = peft.PeftModel.from_pretrained(
                        load_model(str(base), "hf", torch.float32), adapter
                    )
            except (UserWarning, ValueError, RuntimeError) as error:
                cause = " ".join(str(error).split())[:160]
                raise UserError(
                    f"the adapter {adapter} does not fit {base} ({cause}); save it again"
                ) from None
            has_tokenizer = (adapter / "tokenizer_config.json").exists()
            with replacing(folder) as partial:
                _export(adapted.merge_and_unload(), str(adapter if has_tokenizer else base), partial)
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
    obstacle = declared_obstacle(shape)
    if not obstacle and shape.model_type not in TREE_FAMILIES:
        obstacle = tried_obstacle(shape)
    if not obstacle:
        return "tree", "as configured" if setting == "tree" else "the model has plain causal attention"
    if setting == "tree":
        raise UserError(f"the tree engine cannot run {path}: {obstacle}; set engine=hf")
    return "hf", obstacle


def compute_dtype(config: Config) -> torch.dtype:
    """bf16 where it is the faster of the two."""
    if config.precision != "auto":
        return torch.bfloat16 if config.precision == "bf16" else torch.float32
    if distributed.pick_device(config.device).type == "cuda":
        faster = torch.cuda.is_bf16_supported(including_emulation=False)
    else:  # Intel's cores run AVX-512's bf16 products at half their fp32 rate, and gain only from AMX
        chip = torch.cpu.get_capabilities()
        faster = bool(chip.get("amx_bf16") or (chip.get("avx512_bf16") and "Intel" not in chip["cpu_name"]))
    return torch.bfloat16 if faster else torch.float32


def load_model(path: str, engine: str, dtype: torch.dtype, critic: bool = False) -> Any:
    """On the CPU, in eval mode for good: dropout would part the trainer's log-probs from the sampler's."""
    if critic and type(load_config(path)) not in transformers.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING:
        return ValueModel(load_model(path, engine, dtype)).eval()
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each shape, and ours seldom repeat
    options: dict[str, Any] = {"dtype": dtype, "attn_implementation": "tree" if engine == "tree" else None}
    kind = transformers.AutoModelForCausalLM
    if critic:
        kind = transformers.AutoModelForTokenClassification
        options["num_labels"] = 1
    model, report = _pretrained(kind, path, output_loading_info=True, **options)
    # transformers fills what a checkpoint lacks with random numbers.
    missing = sorted(
        name for name in report["missing_keys"] if not critic or name.startswith(model.base_model_prefix)
    )
    if missing:
        unused = sorted(report["unexpected_keys"])
        hint = f"it has {unused[0]} and others like it; rename them" if unused else "save it again, whole"
        raise UserError(f"{path} lacks {len(missing)} weights, such as {missing[0]}; {hint}")
    if not critic:
        return model.eval()
    for name, parameter in model.named_parameters():
        if not name.startswith(model.base_model_prefix):
            nn.init.zeros_(parameter)  # the new value head: the same on every rank, and V = 0 at first
    return model.eval()


def decoder_layers(model: Any) -> nn.ModuleList:
    """Of the language model, where there is a vision tower too."""
    lists = [module for module in model.get_decoder().modules() if isinstance(module, nn.ModuleList)]
    depth = model.config.get_text_config().num_hidden_layers
    return next((layers for layers in lists if len(layers) == depth), None) or max(lists, key=len)


def kv_shape(shape: Any) -> tuple[int, int]:
    """[Hkv, d]: one token's key, or its value, in one layer of a model with this config."""
    shape = shape.get_text_config()
    heads = shape.num_attention_heads
    head_dim = getattr(shape, "head_dim", None) or shape.hidden_size // heads
    return getattr(shape, "num_key_value_heads", None) or heads, head_dim


def add_adapters(model: Any, lora: Lora, config: Config) -> Any:
    """Put LoRA adapters into `model`, in place, and return peft's wrapper around it."""
    peft = require("peft", "lora")
    targets = ["gate_proj", "up_proj", "down_proj"] if config.capo._by_units else "all-linear"
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(config.seed)  # every rank must start from the same A
        return peft.get_peft_model(
            model, peft.LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=targets)
        ).eval()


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


def prepare_for_training(model: Any, config: Config) -> None:
    """Trained weights stay in fp32, where small steps are not rounded away. The rest need only compute."""
    device = distributed.pick_device(config.device)
    dtype = compute_dtype(config)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(torch.float32 if parameter.requires_grad else dtype)
    kernels = None
    if device.type == "cpu":
        cpu._keep_few_shapes()  # for a program that has not tuned its memory
        kernels = training_kernels(model, dtype)
    if kernels or dtype == torch.bfloat16:  # else fp32 gains little, and trains through the stock modules
        for module, forward in for_training(model, kernels).items():
            module.forward = forward
    if config.optim.activation_checkpointing:
        for layer in decoder_layers(model):  # transformers' own switch needs train mode, and so dropout
            layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)
    if not dist.is_initialized():
        model.to(device)
        return
    mesh = init_device_mesh(device.type, (distributed.world_size(),))
    # Inputs are cast by the model itself; FSDP's cast would round the rotary angles a second time.
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for module in [*decoder_layers(model), model]:
        fully_shard(module, mesh=mesh, mp_policy=policy)


def autocast(config: Config) -> torch.autocast:
    """bf16 compute for an unsharded trainer. FSDP casts the weights as it gathers them."""
    enabled = compute_dtype(config) == torch.bfloat16 and not dist.is_initialized()
    return torch.autocast(distributed.pick_device(config.device).type, torch.bfloat16, enabled=enabled)


def local(tensor: Tensor) -> Tensor:
    """This rank's rows."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def whole(tensor: Tensor) -> Tensor:
    """All rows. Every rank must ask at once."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def save_model(trained: dict[str, Tensor], config: Config, folder: Path) -> None:
    """Write the starting model with `trained` put in and adapters merged. All else is kept bit for bit."""
    start = locate(config.model, config)
    model = load_model(start, "hf", torch.float32)
    before = _rounding.sample_matrices(model)
    adapted = config.lora and add_adapters(model, config.lora, config)
    model.load_state_dict(trained, strict=False)
    if adapted:
        model = adapted.merge_and_unload()
    if compute_dtype(config) == torch.bfloat16:
        _rounding.warn_if_rounded_away(before, _rounding.sample_matrices(model))
    _export(model, start, folder)


def _export(model: Any, tokenizer_path: str, folder: Path) -> None:
    try:
        model.generation_config.validate(strict=True)
    except ValueError:  # many models ship sampling settings without do_sample, which saving refuses
        model.generation_config.do_sample = True
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(tokenizer_path).save_pretrained(folder)


def fingerprint(model: Any) -> str:
    """A hash of a spread of each weight. It is the same in bf16 and fp32, with or without adapters."""
    hashed = hashlib.sha256()
    for name, parameter in sorted(model.named_parameters(), key=lambda item: item[0]):
        if "lora_" not in name:
            spread = _rounding.spread(parameter)
            hashed.update(spread.bfloat16().float().cpu().numpy().tobytes())
    return hashed.hexdigest()[:16]
