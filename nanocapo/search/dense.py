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
from pathlib import Path
from typing import Any

import faiss
import numpy as np
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Pooling, Transformer
from tqdm import tqdm

from nanocapo.config import Data, Retrieval
from nanocapo.errors import ServiceError, UserError, warn
from nanocapo.records import Passage
from nanocapo.search.index import DAMAGED, Index, manifest, open_index, user_error
from nanocapo.search.terms import clean
from nanocapo.storage import digest, well_formed

_CHUNK = 512  # passages in memory at once
_TRAINING_VECTORS = 1_000_000  # at most, spread over the corpus
_SEARCH_EFFORT = {"nprobe": 32, "efSearch": 128}  # faiss's own defaults, 1 and 16, miss many neighbours
_DISTANCES = {"euclidean": faiss.METRIC_L2, "manhattan": faiss.METRIC_L1}  # else the inner product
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
        self._model, weights = _load(
            settings.encoder, settings.max_tokens or saved.get("max_tokens"), pooling
        )
        self._declared = pooling is None
        self._metric = _DISTANCES.get(self._model.similarity_fn_name, faiss.METRIC_INNER_PRODUCT)
        if _DEVICE == "cuda":
            self._model.half()
        self._query_prefix, self._passage_prefix = _prefixes(settings, self._model, self._declared)
        self._lock = threading.Lock()  # neither a tokenizer nor a GPU index is safe across threads
        recipe = {  # all that the saved vectors depend on
            "kind": "dense",
            "encoder": weights,
            "passage_prefix": self._passage_prefix,
            "pooling": pooling,
            "max_tokens": self._model.max_seq_length,
            "factory": settings.factory,
        }
        if self._declared:
            modules = [module.get_config_dict() for module in self._model]
            recipe["modules"] = digest(modules, self._model.similarity_fn_name, self._model.truncate_dim)
        if file.is_file():  # ready-made, with a vector for each row of the corpus
            self._index = open_index(data, {"kind": "passages"}, lambda index: None, None)
            self._vectors = _read_vectors(file, self._metric)
            self._check_ready_made(file)
            recipe["factory"] = f"ready-made, {file.stat().st_size} bytes"
        elif file.suffix in (".index", ".faiss") and not file.exists():
            raise UserError(f"{file} does not exist; name a faiss file, or a folder to build an index in")
        else:
            self._index = open_index(
                data, recipe, functools.partial(self._build, settings.factory), settings.index
            )
            self._vectors = _read_vectors(self._index.folder / "vectors.faiss", self._metric)
        self.identity = recipe | {"query_prefix": self._query_prefix, "corpus": self._index.corpus_hash}

    def search(self, queries: list[str], k: int) -> list[list[Passage]]:
        if not queries:
            return []
        depth = min(k + 16, len(self._index))  # a few spare, so that `best` settles ties at the cut
        try:
            with self._lock:
                vectors = self._encode([clean(query) for query in queries], "query")
                scores, rows = self._vectors.search(vectors, depth)  # [queries, depth]
        except RuntimeError as error:  # such as a GPU out of memory
            raise ServiceError(f"dense search failed: {' '.join(str(error).split())}") from None
        if self._metric != faiss.METRIC_INNER_PRODUCT:
            scores = -scores
        found = rows >= 0  # faiss pads with -1
        return [
            self._index.best(rows[i, found[i]], scores[i, found[i]], k) if query.strip() else []
            for i, query in enumerate(queries)
        ]

    def _encode(self, texts: list[str], task: str) -> np.ndarray:
        prompt = self._query_prefix if task == "query" else self._passage_prefix
        unit = self._model.similarity_fn_name == "cosine"
        vectors = self._model.encode(
            texts, prompt=prompt, task=task, normalize_embeddings=unit, show_progress_bar=False
        )
        return vectors.astype(np.float32)  # [texts, width]

    def _build(self, factory: str, index: Index) -> None:
        width, limit = self._model.get_embedding_dimension(), self._model.max_seq_length
        cut = 0
        failure = f"cannot build a {factory!r} index; check the factory and the disk"
        # The vectors wait on disk, since a compressed index may be far smaller than they are.
        with user_error(failure), tempfile.TemporaryFile(dir=index.folder) as scratch:
            built = faiss.index_factory(width, factory, self._metric)
            for start in tqdm(range(0, len(index), _CHUNK), "encoding", unit_scale=_CHUNK, delay=2):
                texts = _texts(
                    map(index.passage, range(start, min(start + _CHUNK, len(index)))), self._declared
                )
                scratch.write(self._encode(texts, "document").tobytes())
                if limit < math.inf:  # static embeddings have none
                    tokens = self._model.tokenizer(
                        [self._passage_prefix + text for text in texts], verbose=False
                    )
                    cut += sum(len(ids) > limit for ids in tokens["input_ids"])
            scratch.flush()
            vectors = np.memmap(scratch, np.float32, "r", shape=(len(index), width))
            built.train(vectors[:: len(vectors) // _TRAINING_VECTORS + 1])
            built.add(vectors)
            for name, value in _SEARCH_EFFORT.items():
                with contextlib.suppress(RuntimeError):  # this kind of index has no such setting
                    faiss.ParameterSpace().set_index_parameter(built, name, value)
            faiss.write_index(built, str(index.folder / "vectors.faiss"))
        if cut:
            warn(f"{cut} of {len(index)} passages are cut at {limit} tokens; split them to search the rest")

    def _check_ready_made(self, file: Path) -> None:
        """The file does not say what it was built from, so see that passages find their own rows."""
        fix = "use the corpus, encoder and pooling that it was built from"
        count = len(self._index)
        rows = np.unique(np.linspace(0, count - 1, 16, dtype=int))
        vectors = self._encode(_texts(map(self._index.passage, rows), self._declared), "document")
        shape, expected = (self._vectors.ntotal, self._vectors.d), (count, vectors.shape[1])
        if shape != expected:
            raise UserError(f"{file} has (vectors, width) of {shape}, not {expected}; {fix}")
        _, found = self._vectors.search(vectors, min(10, count // 10 + 1))
        if (found == rows[:, None]).any(axis=1).mean() < 0.5:  # a compressed index may miss some
            raise UserError(f"the vectors in {file} do not match these passages, row for row; {fix}")


class Reranker:
    """A cross-encoder reads a query together with each passage: more exact than a search, and slower."""

    def __init__(self, name: str, max_tokens: int | None) -> None:
        self._model, self.weights = _load(name, max_tokens, reranker=True)
        self.max_tokens = self._model.max_seq_length
        if self._model.num_labels != 1:
            raise UserError(f"{name} gives no relevance score; set retriever.reranker to a cross-encoder")
        self._lock = threading.Lock()  # a tokenizer is not safe across threads

    def scores(self, query: str, passages: tuple[Passage, ...]) -> list[float]:
        pairs = [(clean(query), text) for text in _texts(passages)]
        with self._lock:
            logits = self._model.predict(pairs, activation_fn=torch.nn.Identity(), show_progress_bar=False)
        return [float(logit) for logit in logits]


def _texts(passages: Iterable[Passage], strip: bool = False) -> list[str]:
    """`strip` drops the line break after an empty title, which older indexes were built with."""
    texts = [well_formed(f"{passage.title}\n{passage.text}") for passage in passages]
    return [text.removeprefix("\n") for text in texts] if strip else texts


def _load(name: str, max_tokens: int | None, pooling: Any = None, reranker: bool = False) -> tuple[Any, str]:
    """An encoder or a reranker, and a hash of its weights and vocabulary."""
    name = os.path.expanduser(name)
    kind = "reranker" if reranker else "encoder"
    fp32 = {"dtype": torch.float32}
    model: Any
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # its table of missing weights would bury the error below
    try:
        if reranker:
            model = CrossEncoder(name, device=_DEVICE, model_kwargs=fp32)
        elif pooling is None:
            model = SentenceTransformer(name, device=_DEVICE, model_kwargs=fp32)
        else:
            safe = {"trust_remote_code": False}
            network = Transformer(name, model_kwargs=fp32 | safe, config_kwargs=safe, processor_kwargs=safe)
            network.tokenizer.padding_side = "right"
            network.modality_config.pop("message", None)  # plain text, even if there is a chat template
            pool = Pooling(network.get_embedding_dimension(), pooling)
            model = SentenceTransformer(modules=[network, pool], device=_DEVICE)
        model.preprocess([("a", "b")] if reranker else ["a"])  # DPR loads, but cannot take text
    except Exception as error:  # each library and architecture has its own
        cause = str(error).strip().partition("\n")[0]
        raise UserError(f"cannot load the {kind} {name} ({cause}); name a hub model or folder") from None
    finally:
        transformers.logging.set_verbosity(verbosity)
    if max_tokens and max_tokens < model.max_seq_length:
        model.max_seq_length = max_tokens

    # Saved indexes hold this hash. Unlike `nanocapo.model.fingerprint` it reads every number, in fp32.
    content = hashlib.sha256(json.dumps(model.tokenizer.get_vocab(), sort_keys=True).encode())
    for key, weight in sorted(model.named_parameters()):
        if ".model.pooler." in key:  # unused, and often left out of a checkpoint
            continue
        if ".model." in key and not getattr(weight, "_is_hf_initialized", False):  # so it is random
            raise UserError(f"{name} has no weights for {key.partition('.model.')[2]}; name another {kind}")
        content.update(weight.detach().cpu().contiguous().numpy())
    return model, content.hexdigest()[:16]


def _prefixes(settings: Retrieval, model: Any, declared: bool) -> tuple[str, str]:
    """For queries and passages: those that are set, else the encoder's prompts, else those of its family."""
    query, passage = settings.query_prefix, settings.passage_prefix
    path = Path(settings.encoder).expanduser()
    names = [path.name]
    if declared and (card := path / "README.md").is_file():  # names a renamed or fine-tuned model's original
        names += re.findall(
            r"^(?:- name|base_model):\s+(?:- )?(\S+)", card.read_text("utf-8", "replace"), re.M
        )
    words = set(re.split(r"[^a-z0-9]+", " ".join(names).lower()))
    lists_its_prompts = declared and (path / "config_sentence_transformers.json").exists()

    usual = ("", "")
    if any(model.prompts.values()):
        prompts = model.prompts
        default = prompts.get(model.default_prompt_name, "")
        document = prompts.get("document") or prompts.get("passage") or prompts.get("corpus")
        usual = (prompts.get("query") or default, document or default)
    elif "e5" in words:
        usual = ("query: ", "passage: ")
    elif {"bge", "en"} <= words:
        usual = ("Represent this sentence for searching relevant passages: ", "")
    elif path.is_dir() and None in (query, passage) and not lists_its_prompts:
        # Nothing in e5's config says that it is e5, and without its prefixes it silently finds less.
        usual = ("query: ", "passage: ")
        warn(f"assuming that {path} needs e5's prefixes; if not, set query_prefix and passage_prefix")
    return (usual[0] if query is None else query, usual[1] if passage is None else passage)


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
