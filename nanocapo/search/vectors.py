"""A faiss index of passage vectors: build one, load it onto the GPUs, check a ready-made one."""

import contextlib
import os
import tempfile
from pathlib import Path
from typing import Any

import faiss
import numpy as np
from tqdm import tqdm

from nanocapo.errors import UserError, warn
from nanocapo.search.dense import Encoder
from nanocapo.search.index import Passages, last_line, reading

_CHUNK = 512  # passages in memory at once
_TRAINING_VECTORS = 1_000_000  # at most, spread over the corpus
_SEARCH_EFFORT = {"nprobe": 32, "efSearch": 128}  # faiss's own defaults, 1 and 16, miss many neighbours


def build(passages: Passages, encoder: Encoder, factory: str, file: Path) -> None:
    try:
        index = faiss.index_factory(encoder.width, factory, faiss.METRIC_INNER_PRODUCT)
        # The vectors wait on disk, since a compressed index may be far smaller than they are.
        with tempfile.TemporaryFile(dir=file.parent) as scratch:
            with tqdm(desc="encoding", total=len(passages), unit=" passages", delay=2) as bar:
                for start in range(0, len(passages), _CHUNK):
                    rows = range(start, min(start + _CHUNK, len(passages)))
                    scratch.write(encoder.passages(map(passages.get, rows)).tobytes())
                    bar.update(len(rows))
            scratch.flush()
            vectors = np.memmap(scratch, np.float32, "r", shape=(len(passages), encoder.width))
            if not index.is_trained:
                index.train(vectors[:: len(vectors) // _TRAINING_VECTORS + 1])
            index.add(vectors)
    except RuntimeError as error:
        raise UserError(f"cannot build a {factory!r} index ({last_line(error)}); check the factory") from None
    for name, value in _SEARCH_EFFORT.items():
        with contextlib.suppress(RuntimeError):  # this kind of index has no such setting
            faiss.ParameterSpace().set_index_parameter(index, name, value)
    try:
        faiss.write_index(index, str(file))
    except RuntimeError as error:
        raise OSError(f"cannot write {file} ({last_line(error)}); free some disk space") from None


def load(file: Path) -> Any:
    """The index: in fp16 and sharded over every visible GPU with faiss-gpu, else in main memory."""
    with reading(file):
        index = faiss.read_index(str(file))
    if index.metric_type != faiss.METRIC_INNER_PRODUCT:
        raise UserError(f"{file} does not rank by inner product; rebuild it with METRIC_INNER_PRODUCT")
    # Under torchrun, every rank would put a copy on every GPU, beside the model in training.
    if faiss.get_num_gpus() == 0 or int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > 1:
        return index
    options = faiss.GpuMultipleClonerOptions()
    options.shard = True
    options.useFloat16 = True
    try:
        return faiss.index_cpu_to_all_gpus(index, co=options)
    except RuntimeError as error:  # too large, or of a kind that has no GPU form, such as HNSW
        warn(f"the index stays on the CPU: {last_line(error)}")
        return index


def check(index: Any, passages: Passages, encoder: Encoder, file: Path) -> None:
    """A ready-made file does not say what it was built from, so see that passages find their own rows."""
    fix = "use the corpus and encoder that it was built from"
    if index.ntotal != len(passages):
        raise UserError(f"{file} has {index.ntotal} vectors for {len(passages)} passages; {fix}")
    if index.d != encoder.width:
        raise UserError(f"{file} has vectors of width {index.d}, not the encoder's {encoder.width}; {fix}")
    rows = np.unique(np.linspace(0, len(passages) - 1, 16, dtype=int))
    depth = min(10, len(passages) // 10 + 1)
    _, found = index.search(encoder.passages(map(passages.get, rows)), depth)
    if (found == rows[:, None]).any(axis=1).mean() < 0.5:  # a compressed index may miss some
        raise UserError(f"the vectors in {file} do not match these passages, row for row; {fix}")
