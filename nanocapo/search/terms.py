"""The words of a query: the terms that BM25 matches, and the pages that it names as [[Title]]."""

import functools
import re
import unicodedata
from itertools import pairwise
from typing import Any

import bm25s
import regex
import Stemmer

from nanocapo.records import Passage
from nanocapo.storage import well_formed

MAX_QUERY_CHARS = 2000
LONGEST_CACHED = 16  # characters
TERMS_VERSION = 3  # raise it when `terms` changes: a saved index is searched as it was built
_STOP_WORDS = frozenset(bm25s.stopwords.STOPWORDS_EN)
# Scripts with no spaces between words, and Korean, whose particles join them.
_UNSPACED = (
    r"[\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]"
)
_STRETCH = rf"[\w&&{_UNSPACED}--\p{{Latin}}]+"
_SPACED = rf"[\w--{_UNSPACED}]{{2,}}|\d"
# By version: (a stretch without spaces | a word). The \w of `regex` takes in marks, such as Hindi's vowels.
_WORD: dict[int, Any] = {
    1: re.compile(r"()(\w\w+|\d)"),
    2: regex.compile(rf"(?V1)({_STRETCH})|({_SPACED})"),
    # Single letters too, but not the end of "Ada's" or "don't".
    3: regex.compile(rf"(?V1)({_STRETCH})|({_SPACED}|(?<!\w['\u2019])\p{{L}})"),
}
_LETTER_A = re.compile(r"\b(\w++)[ -](?:A\b|a\b(?!\s+\S))")  # as in "vitamin A", where it is no article
LINK = re.compile(r"\[\[([^\[\]]*)\]\]")
_FUNCTION_WORDS = """a about across after against al all along also although among an and are around as at
    be because been before between bin both but by da de del della den der des despite di do du during
    each for from had has have he her his however i ibn if in into is it its la later le like many most
    near no nor not now of on once one or other our over she since some that the their then there these
    they this those though through to today two under unlike until upon van von was we were what when
    where which while who whose with within without y you"""
FUNCTION_WORDS = frozenset(_FUNCTION_WORDS.split())


def clean(query: str) -> str:
    """A model can write anything."""
    return well_formed(query[:MAX_QUERY_CHARS])


def terms(text: str, version: int = TERMS_VERSION) -> list[str]:
    """Words with English stemming. A stretch without spaces gives its characters and their adjacent pairs."""
    stems: list[str] = []
    for chunk in unicodedata.normalize("NFKC", text).casefold().split():
        # Without spaces a chunk is a whole passage, which would only fill the cache.
        stem = _stems if len(chunk) <= LONGEST_CACHED else _stems.__wrapped__
        stems += stem(chunk, version)
    if version >= 3:
        stems += ["a" for before in _LETTER_A.findall(text) if before.lower() not in _STOP_WORDS]
    return stems


@functools.lru_cache(2**17)  # most of a corpus is the same few words
def _stems(chunk: str, version: int) -> list[str]:
    words = []
    for unspaced, word in _WORD[version].findall(chunk):
        if unspaced:
            characters = regex.findall(r"\X", unspaced)
            words += characters
            words += map("".join, pairwise(characters))
        elif word not in _STOP_WORDS:
            words.append(word)
    return Stemmer.Stemmer("english", 0).stemWords(words)  # a new one, since threads cannot share it


def content_words(text: str) -> set[str]:
    """In lower case, and without words such as `of`."""
    return set(re.findall(r"\w+", text.lower())) - FUNCTION_WORDS


def page_name(title: str) -> str:
    """A page called "Mercury (planet)" is mentioned as "Mercury"."""
    return title.partition(" (")[0]


def named_first(query: str, hits: list[Passage], mention_weight: float) -> list[Passage]:
    """The hits whose title the query gives as [[Title]], then the rest.

    Within each part, a score counts `mention_weight` times if the hit has a name's words side by side.
    """
    names = [name for name in LINK.findall(query) if content_words(name)]
    titles = [content_words(name) for name in names]
    phrases = [r"\W+".join(re.findall(r"\w+", name)) for name in names]
    mention = re.compile(rf"\b({'|'.join(phrases)})\b", re.IGNORECASE)

    def weighted_score(hit: Passage) -> float:
        if mention.search(f"{hit.title} {hit.text}"):
            return mention_weight * hit.score
        return hit.score

    def is_named(hit: Passage) -> bool:
        return content_words(hit.title) in titles or content_words(page_name(hit.title)) in titles

    if names and mention_weight != 1:
        hits = sorted(hits, key=weighted_score, reverse=True)
    return sorted(hits, key=is_named, reverse=True)
