"""Reranking, against scores worked out one pair at a time."""

import pytest
import torch
from test_retriever import corpus_of, ids
from test_retriever_dense import TEXTS, make_encoder
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from nanocapo.config import Retrieval
from nanocapo.errors import UserError
from nanocapo.retriever import open_retriever

QUERY = "w1 w2 w3 w4 w5"


@pytest.fixture
def data(tmp_path):
    return corpus_of(tmp_path / "corpus.jsonl", *TEXTS)


@pytest.fixture
def encoder(tmp_path):
    return make_encoder(tmp_path / "encoder").folder


def test_the_best_hits_come_in_the_cross_encoders_order(data, encoder):
    model = AutoModelForSequenceClassification.from_pretrained(encoder, num_labels=1).eval()
    model.save_pretrained(encoder)
    tokenizer, plain = AutoTokenizer.from_pretrained(encoder), open_retriever(Retrieval(), data)
    with torch.no_grad():
        scores = {
            hit.id: model(**tokenizer(QUERY, f"{hit.title}\n{hit.text}", return_tensors="pt")).logits.item()
            for hit in plain.search([QUERY], 10)[0]
        }
    best = sorted(scores, key=scores.get, reverse=True)[:3]

    reranked = open_retriever(Retrieval(reranker=encoder, rerank_depth=10), data)
    hits, nothing = reranked.search([QUERY, "unheard"], 3)
    assert [hit.id for hit in hits] == best != ids(plain, QUERY, 3) and nothing == []
    assert [hit.score for hit in hits] == pytest.approx([scores[id] for id in best], abs=1e-5)
    assert sorted(ids(reranked, QUERY, 12)) == sorted(ids(plain, QUERY, 12))
    assert reranked.identity != plain.identity


def test_a_model_with_no_trained_score_is_refused(data, encoder):
    with pytest.raises(UserError, match=r"no weights for .*classifier"):
        open_retriever(Retrieval(reranker=encoder), data)
