"""`model: tiny`: a two-layer Llama with random weights and its own tokenizer, made offline in a second."""

from pathlib import Path

import torch
from filelock import FileLock
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from nanocapo.actions import tool_call
from nanocapo.data.toy import make_world
from nanocapo.storage import cache_folder, replacing

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def tiny_model() -> Path:
    folder = cache_folder() / "tiny-1"  # change the number with the model
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            with replacing(folder) as partial, torch.random.fork_rng(devices=[]):
                torch.manual_seed(0)
                tokenizer = _tokenizer()
                tokenizer.save_pretrained(partial)
                _model(len(tokenizer), tokenizer.eos_token_id).save_pretrained(partial)
    return folder


def _model(vocabulary: int, end_id: int) -> LlamaForCausalLM:
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    ids = {"bos_token_id": None, "eos_token_id": end_id}
    return LlamaForCausalLM(
        LlamaConfig(vocab_size=vocabulary, num_hidden_layers=2, max_position_embeddings=16384, **sizes, **ids)
    )


def _tokenizer() -> PreTrainedTokenizerFast:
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
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|im_end|>", chat_template=TEMPLATE)
