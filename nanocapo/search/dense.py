"""Search with sentence-transformers: an encoder's vectors in faiss, and a cross-encoder that reranks hits."""

import contextlib
import functools
import hashlib
import json
import math
import os
import re
import tempfile
import threading
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import faiss
import numpy as np
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Pooling, Transformer
from tqdm import tqdm

from nanocapo.config import Config, Data, Retrieval
from nanocapo.errors import ServiceError, UserError, warn
from nanocapo.model import compute_dtype
from nanocapo.records import Passage
from nanocapo.search.index import DAMAGED, Index, manifest, open_index, user_error
from nanocapo.search.terms import clean
from nanocapo.storage import digest, well_formed

_CHUNK = 512  # passages in memory at once
_TRAINING_VECTORS = 1_000_000  # at most, spread over the corpus
_SEARCH_EFFORT = ("nprobe=32", "efSearch=128")  # faiss's own defaults, 1 and 16, miss many neighbours
_DISTANCES = {"euclidean": faiss.METRIC_L2, "manhattan": faiss.METRIC_L1}  # else the inner product
_E5_PREFIXES = ("query: ", "passage: ")
_ORIGINAL = re.compile(r"^(?:- name|base_model):\s+(?:- )?(\S+)", re.MULTILINE)  # in a model card
_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Dense:
    """An encoder's vectors, searched by faiss.

    The encoder's own files give its pooling, prompts, head, similarity and length. Setting `pooling` puts
    them aside, for the bare network and cosine similarity.
    """

    def __init__(self, settings: Retrieval, data: Data) -> None:
        file = Path(settings.index or "").expanduser()
        saved = manifest(file).get("recipe", {}) if settings.index else {}
        pooling = settings.pooling or saved.get("pooling")  # a saved index is searched as it was built
        max_tokens = settings.max_tokens or saved.get("max_tokens")
        model, weights = _load(settings.encoder, max_tokens, pooling)
        if _DEVICE == "cuda":
            model.half()
        self._model = model
        self._pooling = pooling
        self._factory = settings.factory
        self._metric = _DISTANCES.get(model.similarity_fn_name, faiss.METRIC_INNER_PRODUCT)
        self._prefix = _prefixes(settings, model, stored=bool(pooling and max_tokens))
        self._lock = threading.Lock()  # neither a tokenizer nor a GPU index is safe across threads
        recipe = {  # all that the saved vectors depend on
            "kind": "dense",
            "encoder": weights,
            "passage_prefix": self._prefix["document"],
            "pooling": pooling,
            "max_tokens": model.max_seq_length,
            "factory": settings.factory,
        }
        if not pooling:
            modules = [module.get_config_dict() for module in model]
            recipe["modules"] = digest(modules, model.similarity_fn_name, model.truncate_dim)
        # A mistyped file must not start hours of encoding into a folder of that name.
        if file.is_file() or (file.suffix in (".index", ".faiss") and not file.exists()):
            self._vectors = _read_vectors(file, self._metric)
            self._index = open_index(data, {"kind": "passages"}, lambda index: None, None)
            self._check_ready_made(file)
            recipe["factory"] = f"ready-made, {file.stat().st_size} bytes"
        else:
            self._index = open_index(data, recipe, self._build, settings.index)
            self._vectors = _read_vectors(self._index.folder / "vectors.faiss", self._metric)
        self.identity = recipe | {"query_prefix": self._prefix["query"], "corpus": self._index.corpus_hash}

    def search(self, queries: list[str], k: int) -> list[list[Passage]]:
        if not queries:
            return []
        depth = min(k + 16, len(self._index))  # a few spare, so that `best` settles ties at the cut
        texts = [clean(query) for query in queries]
        try:
            with self._lock:
                vectors = self._encode(texts, "query")
                all_scores, all_rows = self._vectors.search(vectors, depth)  # [queries, depth]
        except RuntimeError as error:  # such as a GPU out of memory
            raise ServiceError(f"dense search failed: {error!r}") from None
        if self._metric != faiss.METRIC_INNER_PRODUCT:
            all_scores *= -1
        results = []
        for query, scores, rows in zip(queries, all_scores, all_rows):
            found = rows >= 0  # faiss pads with -1
            hits = self._index.best(rows[found], scores[found], k)
            results.append(hits if query.strip() else [])
        return results

    def _encode(self, texts: list[str], task: str) -> np.ndarray:
        unit = self._model.similarity_fn_name == "cosine"
        vectors = self._model.encode(
            texts, prompt=self._prefix[task], task=task, normalize_embeddings=unit, show_progress_bar=False
        )
        return vectors.astype(np.float32)  # [texts, width]

    def _texts(self, index: Index, rows: Iterable[int]) -> list[str]:
        texts = [_text(index.passage(row)) for row in rows]
        if self._pooling:  # stored indexes were built with a line break even after an empty title
            return texts
        return [text.removeprefix("\n") for text in texts]

    def _build(self, index: Index) -> None:
        width = self._model.get_embedding_dimension()
        limit = self._model.max_seq_length
        rows = range(len(index))
        cut = 0
        failure = "cannot build the index; check retriever.factory and the disk"
        # The vectors wait on disk, since a compressed index may be far smaller than they are.
        with user_error(failure), tempfile.TemporaryFile(dir=index.folder) as scratch:
            built = faiss.index_factory(width, self._factory, self._metric)
            for start in tqdm(rows[::_CHUNK], "encoding", unit_scale=_CHUNK, delay=2):
                texts = self._texts(index, rows[start : start + _CHUNK])
                scratch.write(self._encode(texts, "document").tobytes())
                if limit < math.inf:  # static embeddings have none
                    prefixed = [self._prefix["document"] + text for text in texts]
                    tokens = self._model.tokenizer(prefixed, verbose=False).input_ids
                    cut += sum(len(ids) > limit for ids in tokens)
            scratch.flush()
            vectors = np.memmap(scratch, np.float32, "r").reshape(-1, width)
            built.train(vectors[:: len(rows) // _TRAINING_VECTORS + 1])
            built.add(vectors)
            for setting in _SEARCH_EFFORT:
                with contextlib.suppress(RuntimeError):  # this kind of index has no such setting
                    faiss.ParameterSpace().set_index_parameters(built, setting)  # type: ignore[arg-type]
            faiss.write_index(built, str(index.folder / "vectors.faiss"))
        if cut:
            warn(f"{cut} of {len(rows)} passages are cut at {limit} tokens; split them to search the rest")

    def _check_ready_made(self, file: Path) -> None:
        """The file does not say what it was built from, so see that passages find their own rows."""
        count = len(self._index)
        rows = np.linspace(0, count - 1, min(16, count), dtype=int)
        vectors = self._encode(self._texts(self._index, rows), "document")
        if self._vectors.ntotal == count and self._vectors.d == vectors.shape[1]:
            _, found = self._vectors.search(vectors, min(10, count // 10 + 1))
            if (found == rows[:, None]).any(axis=1).mean() >= 0.5:  # a compressed index may miss some
                return
        raise UserError(
            f"the {self._vectors.ntotal} vectors in {file} do not match these {count} passages, row for row; "
            "use the corpus, encoder and pooling that it was built from"
        )


class Reranked:
    """Another retriever's best `rerank_depth` hits (or `k`, if that is more), in a cross-encoder's order."""

    def __init__(self, first: Any, settings: Retrieval) -> None:
        self.first = first
        self._depth = settings.rerank_depth
        self._model, weights = _load(str(settings.reranker), settings.max_tokens, reranker=True)
        if self._model.num_labels != 1:
            raise UserError("retriever.reranker gives no single relevance score; name a cross-encoder")
        self._lock = threading.Lock()  # a tokenizer is not safe across threads
        self._rerank = functools.lru_cache(1024)(self._in_order)  # an agent often asks again
        self.identity = first.identity | {"reranker": [weights, self._depth, self._model.max_seq_length]}
        if compute_dtype(Config(model="", precision=settings.rerank_precision)) == torch.bfloat16:
            self._model.bfloat16()
            self.identity["reranker"].append("bf16")

    def search(self, queries: list[str], k: int) -> list[list[Passage]]:
        results = self.first.search(queries, max(k, self._depth))
        return [self._rerank(query, *hits)[:k] for query, hits in zip(queries, results)]

    def _in_order(self, query: str, *hits: Passage) -> list[Passage]:
        pairs = [(clean(query), _text(hit)) for hit in hits]
        with self._lock:
            logits = self._model.predict(pairs, activation_fn=torch.nn.Identity(), show_progress_bar=False)
        scored = [replace(hit, score=float(logit)) for hit, logit in zip(hits, logits)]
        return sorted(scored, key=lambda hit: -hit.score)


def _text(passage: Passage) -> str:
    return well_formed(f"{passage.title}\n{passage.text}")


def _load(name: str, max_tokens: int | None, pooling: Any = None, reranker: bool = False) -> tuple[Any, str]:
    """An encoder or a reranker, and a hash of its weights and vocabulary."""
    name = os.path.expanduser(name)
    fp32 = {"dtype": torch.float32}
    model: Any
    try:
        if pooling:
            safe = {"trust_remote_code": False}
            network = Transformer(name, model_kwargs=fp32 | safe, config_kwargs=safe, processor_kwargs=safe)
            network.tokenizer.padding_side = "right"
            network.modality_config.pop("message", None)  # plain text, even if there is a chat template
            pool = Pooling(network.get_embedding_dimension(), pooling)
            model = SentenceTransformer(modules=[network, pool], device=_DEVICE)
        else:
            kind = CrossEncoder if reranker else SentenceTransformer
            model = kind(name, device=_DEVICE, model_kwargs=fp32)
        model.preprocess([("a", "b")] if reranker else ["a"])  # DPR loads, but cannot take text
    except Exception as error:  # each library and architecture has its own
        cause = str(error).strip().partition("\n")[0]
        raise UserError(f"cannot load {name} to search with ({cause}); name a hub model or folder") from None
    if max_tokens and max_tokens < model.max_seq_length:
        model.max_seq_length = max_tokens

    # Saved indexes hold this hash. Unlike `nanocapo.model.fingerprint` it reads every number, in fp32.
    vocabulary = json.dumps(model.tokenizer.get_vocab(), sort_keys=True)
    content = hashlib.sha256(vocabulary.encode())
    for key, weight in sorted(model.named_parameters()):
        if ".model.pooler." in key:  # unused, and often left out of a checkpoint
            continue
        if ".model." in key and not getattr(weight, "_is_hf_initialized", False):  # so it is random
            raise UserError(f"{name} has no weights for {key}; name another model")
        content.update(weight.detach().cpu().contiguous().numpy())
    return model, content.hexdigest()[:16]


def _prefixes(settings: Retrieval, model: Any, stored: bool) -> dict[str, str]:
    """For queries and documents: those that are set, else the encoder's prompts, else those of its family.

    Older runs and indexes have `stored` both a pooling and a length, and took any unknown folder for e5.
    """
    path = Path(settings.encoder).expanduser()
    names = [path.name]
    card = path / "README.md"  # names a renamed or fine-tuned model's original
    if card.is_file() and not stored:
        names += _ORIGINAL.findall(card.read_text("utf-8", "replace"))
    words = re.split(r"[^a-z0-9]+", " ".join(names).lower())
    chosen = {"query": settings.query_prefix, "document": settings.passage_prefix}
    given = {task: prefix for task, prefix in chosen.items() if prefix is not None}

    query = document = ""
    prompts = model.prompts
    if any(prompts.values()):
        default = prompts.get(model.default_prompt_name, "")
        query = prompts.get("query") or default
        document = prompts.get("document") or prompts.get("passage") or prompts.get("corpus") or default
    elif "e5" in words:
        query, document = _E5_PREFIXES
    elif "bge" in words and "en" in words:
        query = "Represent this sentence for searching relevant passages: "
    elif path.is_dir() and given != chosen:
        # Nothing in e5's config says that it is e5, and with the wrong prefixes an encoder finds less.
        fix = "set retriever.query_prefix and passage_prefix: 'query: ' and 'passage: ' for e5, '' for none"
        if stored:
            query, document = _E5_PREFIXES
            warn(f"assuming that {path} needs e5's prefixes; {fix}")
        elif settings.pooling or not (path / "config_sentence_transformers.json").exists():
            raise UserError(f"{path} does not say which prefixes it needs; {fix}")
    return {"query": query, "document": document} | given


def _read_vectors(file: Path, metric: int) -> Any:
    """A faiss index: in fp16 and sharded over every visible GPU with faiss-gpu, else in main memory."""
    with user_error(DAMAGED.format(file)):
        vectors = faiss.read_index(str(file))
    if vectors.metric_type != metric:
        raise UserError(f"{file} does not rank as the encoder does; rebuild it, as a rule by inner product")
    # Under torchrun, every rank would put a copy on every GPU, beside the model in training.
    if faiss.get_num_gpus() == 0 or int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > 1:
        return vectors
    options = faiss.GpuMultipleClonerOptions()
    options.shard = options.useFloat16 = True
    try:
        return faiss.index_cpu_to_all_gpus(vectors, co=options)
    except RuntimeError as error:  # too large, or of a kind that has no GPU form, such as HNSW
        warn(f"the index stays on the CPU: {error}")
        return vectors
