"""A cross-encoder, which reads a query together with each passage: more exact than a search, and slower."""

import threading
from collections.abc import Sequence
from pathlib import Path

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from nanocapo.errors import UserError
from nanocapo.records import Passage
from nanocapo.search.dense import fingerprint
from nanocapo.storage import well_formed


class Reranker:
    def __init__(self, name: str, max_tokens: int) -> None:
        name = str(Path(name).expanduser())
        try:
            self._tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            self._model, loading = AutoModelForSequenceClassification.from_pretrained(
                name, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
            )
        except (OSError, ValueError) as error:
            cause = str(error).partition("\n")[0]
            raise UserError(f"cannot load reranker {name} ({cause}); name a hub model or folder") from None
        if loading["missing_keys"] or self._model.config.num_labels != 1:
            raise UserError(f"{name} gives no relevance score; set retriever.reranker to a cross-encoder")
        self.fingerprint = fingerprint(self._model, self._tokenizer)
        self._max_tokens = min(max_tokens, self._tokenizer.model_max_length)
        self._model.eval().to("cuda" if torch.cuda.is_available() else "cpu")
        self._lock = threading.Lock()  # a tokenizer is not safe across threads

    @torch.inference_mode()
    def scores(self, query: str, passages: Sequence[Passage]) -> list[float]:
        if not passages:
            return []
        texts = [well_formed(f"{p.title}\n{p.text}") for p in passages]
        with self._lock:
            inputs = self._tokenizer(
                [query] * len(texts),
                texts,
                max_length=self._max_tokens,
                truncation=True,
                padding=True,
                return_tensors="pt",
            )
        return self._model(**inputs.to(self._model.device)).logits[:, 0].tolist()
