"""Dense retrieval, against vectors worked out one text at a time."""

import json
import random
import shutil
from types import SimpleNamespace

import faiss
import numpy as np
import pytest
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from test_retriever import corpus_of, ids, refuse
from transformers import BertConfig, BertModel, BertTokenizer

from nanocapo.config import Data, Retrieval
from nanocapo.errors import UserError
from nanocapo.retriever import open_retriever
from nanocapo.search.dense import Dense

WORDS = [f"w{i}" for i in range(100)]
TEXTS = [" ".join(random.Random(i).choices(WORDS, k=8 + i % 9)) for i in range(80)]
QUERIES = ["w1 w2 w3 w4 w5", "w7"]


def make_encoder(folder, seed=0):
    torch.manual_seed(seed)
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "query", "passage", ":", *WORDS]
    tokenizer = BertTokenizer(vocab={token: i for i, token in enumerate(tokens)})
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = BertModel(BertConfig(vocab_size=len(tokens), initializer_range=0.2, **sizes)).eval()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)

    def embed(texts, pooling="mean"):
        with torch.no_grad():
            states = [model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0] for text in texts]
        pooled = [state[0] if pooling == "cls" else state.mean(0) for state in states]
        return np.stack([(vector / vector.norm()).numpy() for vector in pooled])

    return SimpleNamespace(folder=str(folder), embed=embed)


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return make_encoder(tmp_path_factory.mktemp("models") / "e5-tiny")


@pytest.fixture
def data(tmp_path):
    return corpus_of(tmp_path / "corpus.jsonl", *TEXTS)


def dense(encoder, data, **settings):
    return open_retriever(Retrieval(**{"kind": "dense", "encoder": encoder.folder, **settings}), data)


def assert_exact(engine, encoder, pooling="mean", prefixes=("query: ", "passage: ")):
    queries = encoder.embed([prefixes[0] + query for query in QUERIES], pooling)
    cosines = queries @ encoder.embed([prefixes[1] + text for text in TEXTS], pooling).T
    tolerance = 5e-3 if torch.cuda.is_available() else 1e-5
    for expected, hits in zip(cosines, engine.search(QUERIES, 4), strict=True):
        assert [hit.score for hit in hits] == pytest.approx(sorted(expected)[:-5:-1], abs=tolerance)
        assert [hit.score for hit in hits] == pytest.approx(
            [expected[TEXTS.index(hit.text)] for hit in hits], abs=tolerance
        )


@pytest.mark.parametrize("factory", ["Flat", "IVF2,Flat", "HNSW16"])
def test_faiss_on_the_cpu_finds_the_nearest_passages(encoder, data, factory):
    assert_exact(dense(encoder, data, factory=factory), encoder)


def test_an_approximate_index_is_saved_with_its_search_effort(encoder, data):
    ivf, hnsw = (dense(encoder, data, factory=factory)._index.folder for factory in ("IVF2,Flat", "HNSW16"))
    assert faiss.read_index(str(ivf / "vectors.faiss")).nprobe == 32
    graph = faiss.read_index(str(hnsw / "vectors.faiss"))
    assert graph.hnsw.efSearch == 128


def test_pooling_and_prefixes_can_be_set(encoder, data):
    engine = dense(encoder, data, pooling="cls", query_prefix="w9 ", passage_prefix="")
    assert_exact(engine, encoder, "cls", ("w9 ", ""))


def declare(folder, encoder, pooling="mean", head=False, length=512, **declared):
    """The encoder, saved with sentence-transformers' files."""
    parts = [modules.Transformer(encoder.folder, max_seq_length=length), modules.Pooling(32, pooling)]
    model = SentenceTransformer(modules=parts + [modules.Dense(32, 8)] * head, device="cpu", **declared)
    model.save(str(folder), create_model_card=False)
    return SimpleNamespace(folder=str(folder), model=model)


@pytest.mark.parametrize(
    "declared",
    [
        {"pooling": "lasttoken"},
        {"pooling": "cls", "head": True},
        {"length": 9},
        {"similarity_fn_name": "dot"},
        {"similarity_fn_name": "manhattan"},
        {"prompts": {"query": "w8 ", "passage": "w9 w9 "}},
    ],
    ids=str,
)
def test_an_encoder_is_used_as_its_files_declare(encoder, data, tmp_path, declared):
    saved = declare(tmp_path / "mine", encoder, **declared)
    prompts, model = declared.get("prompts", {}), saved.model
    queries = model.encode(QUERIES, prompt=prompts.get("query"))
    best = model.similarity(queries, model.encode(TEXTS, prompt=prompts.get("passage"))).topk(3)
    for hits, scores, rows in zip(dense(saved, data).search(QUERIES, 3), *best, strict=True):
        assert [hit.id for hit in hits] == [f"p{row}" for row in rows]
        assert [hit.score for hit in hits] == pytest.approx(scores.tolist(), rel=5e-3)


def test_e5_is_known_by_its_card_and_declared_prompts_come_first(encoder, data, tmp_path):
    tuned = declare(tmp_path / "tuned", encoder)
    (tmp_path / "tuned/README.md").write_text("---\nbase_model: intfloat/e5-base-v2\n---\n")
    assert_exact(dense(tuned, data), encoder)
    instructed = declare(tmp_path / "e5-instruct", encoder, prompts={"query": "w8 "})
    assert_exact(dense(instructed, data), encoder, prefixes=("w8 ", ""))


def test_a_cached_index_does_not_outlive_a_head_or_a_pooling(encoder, data, tmp_path):
    changes = [{"head": True}, {"head": True}, {}, {"pooling": "max"}]  # each head is drawn afresh
    engines = [dense(declare(tmp_path / "mine", encoder, **change), data) for change in changes]
    assert len({engine._index.folder for engine in engines}) == 4


def test_an_index_built_with_a_set_pooling_is_searched_that_way(encoder, data, tmp_path, monkeypatch):
    """Stored configs and indexes have these settings, whatever their encoder declares."""
    saved = declare(tmp_path / "e5", encoder, "cls", head=True, prompts={"query": "w8 "})
    built = dense(saved, data, pooling="mean", max_tokens=256, index=str(tmp_path / "index"))
    assert list(built.identity)[:6] == [
        "kind",
        "encoder",
        "passage_prefix",
        "pooling",
        "max_tokens",
        "factory",
    ]
    monkeypatch.setattr(Dense, "_build", refuse)
    reopened = dense(saved, data, index=str(tmp_path / "index"))
    assert_exact(reopened, encoder)
    assert reopened.identity == built.identity


def test_a_passage_is_read_to_the_encoders_limit_and_cut_ones_are_counted(encoder, tmp_path, capsys):
    texts = ["w1 " * 300 + "w2", "w1 " * 300 + "w3 " * 50, "w1 " * 600]
    [hits] = dense(encoder, corpus_of(tmp_path / "c.jsonl", *texts)).search(["w3"], 3)
    assert len({hit.score for hit in hits}) == 3
    assert "1 of 3 passages are cut at 512 tokens" in capsys.readouterr().err


def test_missing_weights_are_refused_but_for_the_unused_pooler(data, tmp_path):
    encoder, file = make_encoder(tmp_path / "e5"), tmp_path / "e5/model.safetensors"
    weights = {name: weight.clone() for name, weight in load_file(file).items() if "pooler" not in name}
    save_file(weights, file)
    assert_exact(dense(encoder, data), encoder)
    save_file({f"module.{name}": weight for name, weight in weights.items()}, file)
    with pytest.raises(UserError, match=r"no weights for .*embeddings"):
        dense(encoder, data)


def test_two_passages_give_two_hits_in_row_order(encoder, tmp_path):
    engine = dense(encoder, corpus_of(tmp_path / "c.jsonl", "w1", "w1"))
    assert ids(engine, "w2", k=4) == ["p0", "p1"]
    assert [len(hits) for hits in engine.search([" ", "\ud800", "w1 " * 9999], 1)] == [0, 1, 1]
    assert engine.search([], 1) == []


def test_a_renamed_e5_keeps_its_prefixes_and_index(encoder, data, tmp_path, monkeypatch):
    first = dense(encoder, data)
    monkeypatch.setattr(Dense, "_build", refuse)
    renamed = SimpleNamespace(folder=str(shutil.copytree(encoder.folder, tmp_path / "mine")))
    (tmp_path / "mine/README.md").write_text("---\nmodel-index:\n- name: e5-base-v2\n---\n")
    second = dense(renamed, data)
    assert_exact(second, encoder)
    assert second.identity == first.identity


def test_an_unknown_folder_must_be_given_its_prefixes(data, tmp_path):
    unknown = make_encoder(tmp_path / "mine")
    for settings in ({}, {"query_prefix": ""}, {"pooling": "cls"}):
        with pytest.raises(UserError, match=r"set retriever\.query_prefix"):
            dense(unknown, data, **settings)
    assert_exact(dense(unknown, data, query_prefix="", passage_prefix=""), unknown, prefixes=("", ""))


def test_a_stored_run_or_index_still_takes_an_unknown_folder_for_e5(data, tmp_path, capsys):
    unknown, index = make_encoder(tmp_path / "mine"), str(tmp_path / "index")
    assert_exact(dense(unknown, data, pooling="mean", max_tokens=256, index=index), unknown)
    assert_exact(dense(unknown, data, index=index), unknown)
    assert "e5's prefixes" in capsys.readouterr().err


def test_another_encoder_is_rebuilt_in_the_cache_and_refused_elsewhere(data, tmp_path):
    old, index = make_encoder(tmp_path / "e5", seed=1), str(tmp_path / "index")
    dense(old, data)
    dense(old, data, index=index)
    new = make_encoder(tmp_path / "e5", seed=2)
    assert_exact(dense(new, data), new)
    with pytest.raises(UserError, match="built with encoder"):
        dense(new, data, index=index)


def test_a_ready_made_index_loads_only_with_its_corpus_and_encoder(encoder, tmp_path):
    def search_r1_corpus(texts):
        rows = [json.dumps({"id": str(i), "contents": f'""\n{text}'}) for i, text in enumerate(texts)]
        (tmp_path / "wiki.jsonl").write_text("\n".join(rows))
        return Data(corpus=str(tmp_path / "wiki.jsonl"))

    flat, file = faiss.IndexFlatIP(32), str(tmp_path / "e5_Flat.index")
    flat.add(encoder.embed([f"passage: {text}" for text in TEXTS]))
    faiss.write_index(flat, file)
    assert_exact(dense(encoder, search_r1_corpus(TEXTS), index=file), encoder)
    with pytest.raises(UserError, match="do not match"):
        dense(make_encoder(tmp_path / "e5-other", seed=1), search_r1_corpus(TEXTS), index=file)
    with pytest.raises(UserError, match="do not match"):
        dense(encoder, search_r1_corpus(TEXTS[::-1]), index=file)
    with pytest.raises(UserError, match=r"80 vectors .* 79 passages"):
        dense(encoder, search_r1_corpus(TEXTS[1:]), index=file)


def test_mistakes_end_in_one_line(encoder, data, tmp_path):
    files = [{"index": data.corpus}, {"index": str(tmp_path / "mistyped.index")}]
    for settings in ({"factory": "Flatt"}, {"factory": "IVF999,Flat"}, *files):
        with pytest.raises(UserError) as error:
            dense(encoder, data, **settings)
        assert "\n" not in str(error.value) and ".cpp" not in str(error.value)
    with pytest.raises(UserError, match="cannot load"):
        dense(SimpleNamespace(folder=str(tmp_path)), data)


def test_faiss_gpu_is_asked_for_fp16_shards_and_may_decline(encoder, data, monkeypatch, capsys):
    asked = []

    def clone(index, co=None, ngpu=-1):
        asked.append(vars(co))
        if not isinstance(index, faiss.IndexFlat):
            raise RuntimeError("This index type is not implemented on GPU.")
        return faiss.clone_index(index)

    monkeypatch.setattr(faiss, "get_num_gpus", lambda: 2)
    monkeypatch.setattr(faiss, "GpuMultipleClonerOptions", SimpleNamespace, raising=False)
    monkeypatch.setattr(faiss, "index_cpu_to_all_gpus", clone)
    assert_exact(dense(encoder, data), encoder)
    assert_exact(dense(encoder, data, factory="HNSW16"), encoder)
    assert "stays on the CPU" in capsys.readouterr().err
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    dense(encoder, data)
    assert asked == [{"shard": True, "useFloat16": True}] * 2


def test_real_e5_finds_passages_that_share_no_word_with_the_query(tmp_path):
    name = "intfloat/e5-small-v2"
    try:
        snapshot_download(name, allow_patterns=["config.json", "model.safetensors"])
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")
    texts = ["Bonds fell as rates rose.", "Puppies need daily walks.", "Knead the dough, then bake it."]
    engine = open_retriever(Retrieval(kind="dense", encoder=name), corpus_of(tmp_path / "c.jsonl", *texts))
    results = engine.search(["how to make bread", "exercise for young dogs", "financial markets"], 1)
    assert [hits[0].id for hits in results] == ["p2", "p1", "p0"]
    assert (engine.identity["query_prefix"], engine.identity["passage_prefix"]) == ("query: ", "passage: ")
