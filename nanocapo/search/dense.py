"""Text to unit vectors with a transformers encoder, with the prefixes that it was trained on."""

import hashlib
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer
from transformers.utils import cached_file

from nanocapo.config import Retrieval
from nanocapo.errors import UserError, warn
from nanocapo.records import Passage
from nanocapo.storage import well_formed

_BATCH = 32
_E5_PREFIXES = ("query: ", "passage: ")
_BGE_PREFIXES = ("Represent this sentence for searching relevant passages: ", "")


class Encoder:
    def __init__(self, settings: Retrieval) -> None:
        name = str(Path(settings.encoder).expanduser())
        try:
            self._tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            self._model = AutoModel.from_pretrained(name, dtype=torch.float32, trust_remote_code=False).eval()
        except (OSError, ValueError) as error:
            cause = str(error).partition("\n")[0]
            raise UserError(f"cannot load the encoder {name} ({cause}); name a hub model or folder") from None
        _check_pooling(name, settings.pooling)
        positions = getattr(self._model.config, "max_position_embeddings", settings.max_tokens)
        self._max_tokens = min(settings.max_tokens, positions, self._tokenizer.model_max_length)
        self._pooling = settings.pooling
        self._query_prefix, self._passage_prefix = _prefixes(settings)
        self.query_recipe = {"query_prefix": self._query_prefix}
        self.passage_recipe = {  # all that a passage's vector depends on
            "encoder": fingerprint(self._model, self._tokenizer),
            "passage_prefix": self._passage_prefix,
            "pooling": self._pooling,
            "max_tokens": self._max_tokens,
        }
        if torch.cuda.is_available():
            self._model.to("cuda", torch.float16)
        self.width: int = self.queries(["width"]).shape[1]

    def queries(self, queries: Iterable[str]) -> np.ndarray:
        return self._encode([self._query_prefix + query for query in queries])

    def passages(self, passages: Iterable[Passage]) -> np.ndarray:
        return self._encode([f"{self._passage_prefix}{p.title}\n{p.text}" for p in passages])

    def _encode(self, texts: list[str]) -> np.ndarray:
        """[texts, width], in order. Texts of like length share a batch, so that little is padding."""
        order = np.argsort([len(text) for text in texts], kind="stable")
        texts = [well_formed(texts[i]) for i in order]
        batches = [self._encode_batch(texts[i : i + _BATCH]) for i in range(0, len(texts), _BATCH)]
        return np.concatenate(batches)[np.argsort(order)]

    @torch.inference_mode()
    def _encode_batch(self, texts: list[str]) -> np.ndarray:
        inputs = self._tokenizer(
            texts,
            max_length=self._max_tokens,
            truncation=True,
            padding=True,
            padding_side="right",
            return_tensors="pt",
        ).to(self._model.device)
        hidden = self._model(**inputs).last_hidden_state.float()  # [texts, tokens, width]
        if self._pooling == "cls":
            pooled = hidden[:, 0]
        else:  # the sum points the same way as the mean
            pooled = hidden.masked_fill(inputs["attention_mask"][..., None] == 0, 0).sum(dim=1)
        return torch.nn.functional.normalize(pooled, dim=-1).cpu().numpy()


def _prefixes(settings: Retrieval) -> tuple[str, str]:
    """For queries and passages: those that are set, else those of the encoder's family."""
    query, passage = settings.query_prefix, settings.passage_prefix
    path = Path(settings.encoder).expanduser()
    words = re.split(r"[^a-z0-9]+", path.name.lower())
    if "e5" in words:
        usual = _E5_PREFIXES
    elif "bge" in words and "en" in words:
        usual = _BGE_PREFIXES
    elif path.is_dir():
        # Nothing in e5's config says that it is e5, and without its prefixes it silently finds less.
        usual = _E5_PREFIXES
        if query is None or passage is None:
            warn(f"assuming that {path} needs e5's prefixes; if not, set query_prefix and passage_prefix")
    else:
        usual = ("", "")
    return (usual[0] if query is None else query, usual[1] if passage is None else passage)


def _check_pooling(name: str, pooling: str) -> None:
    try:
        file = cached_file(name, "1_Pooling/config.json")
    except OSError:
        return  # only sentence-transformers models declare their pooling
    if file and json.loads(Path(file).read_bytes()).get("pooling_mode_cls_token") and pooling != "cls":
        warn(f"{name} was trained with cls pooling, not {pooling}; set retriever.pooling=cls")


def fingerprint(model: Any, tokenizer: Any) -> str:
    """Of the weights and vocabulary: a renamed encoder is the same one, and a retrained one is not."""
    content = hashlib.sha256(json.dumps(tokenizer.get_vocab(), sort_keys=True).encode())
    for name, weight in sorted(model.named_parameters()):
        if not name.startswith("pooler."):  # unused, and random when a checkpoint leaves it out
            content.update(weight.detach().contiguous().numpy())
    return content.hexdigest()[:16]
