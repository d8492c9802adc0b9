"""From text to the terms that BM25 matches."""

import re
import unicodedata
from itertools import pairwise
from typing import Any

import bm25s
import regex

from nanocapo.records import Passage

_STOP_WORDS = frozenset(bm25s.stopwords.STOPWORDS_EN)
# Scripts with no spaces between words, and Korean, whose particles join them.
_UNSPACED = (
    r"[\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]"
)
# Unlike that of `re`, this \w takes in combining marks, such as Hindi's vowel signs.
_WORD = regex.compile(rf"(?V1)([\w&&{_UNSPACED}--\p{{Latin}}]+)|([\w--{_UNSPACED}]{{2,}}|\d)")


def terms(text: str, stemmer: Any) -> list[str]:
    """Words with English stemming. A stretch without spaces gives its characters and their adjacent pairs."""
    words = []
    for unspaced, word in _WORD.findall(_fold(text)):
        if word and word not in _STOP_WORDS:
            words.append(word)
        elif unspaced:
            characters = regex.findall(r"\X", unspaced)
            words += characters
            words += map("".join, pairwise(characters))
    return stemmer.stemWords(words)


def first_terms(text: str, stemmer: Any) -> list[str]:
    """As the first release cut text, which its indexes still need."""
    words = re.findall(r"\w\w+|\d", _fold(text))
    return stemmer.stemWords([word for word in words if word not in _STOP_WORDS])


def _fold(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


_LINK = re.compile(r"\[\[([^\[\]]*)\]\]")


def page_name(title: str) -> str:
    """A page called "Mercury (planet)" is mentioned as "Mercury"."""
    return title.partition(" (")[0]


def has_link(query: str) -> bool:
    return bool(_LINK.search(query))


def without_brackets(query: str) -> str:
    return _LINK.sub(r" \1 ", query).strip()


def named_first(query: str, hits: list[Passage]) -> list[Passage]:
    """The hits whose title the query gives as [[Title]], then the rest. Each part keeps its order."""
    names = [words for name in _LINK.findall(query) if (words := content_words(name))]

    def is_named(hit: Passage) -> bool:
        return content_words(hit.title) in names or content_words(page_name(hit.title)) in names

    return sorted(hits, key=is_named, reverse=True)


def favour_mentions(query: str, hits: list[Passage], weight: float) -> list[Passage]:
    """The hits by score, which counts `weight` times for one that has a [[name]]'s words side by side."""
    phrases = [_phrase(name) for name in _LINK.findall(query) if content_words(name)]

    def weighted_score(hit: Passage) -> float:
        mentions = any(phrase.search(f"{hit.title} {hit.text}") for phrase in phrases)
        return weight * hit.score if mentions else hit.score

    return sorted(hits, key=weighted_score, reverse=True)


def _phrase(name: str) -> re.Pattern[str]:
    """Its words in order, whatever their case and the punctuation between them."""
    words = re.findall(r"\w+", name)
    return re.compile(r"\b" + r"\W+".join(words) + r"\b", re.IGNORECASE)


_FUNCTION_WORDS = """a about across after against al all along also although among an and are around as at
    be because been before between bin both but by da de del della den der des despite di do du during
    each for from had has have he her his however i ibn if in into is it its la later le like many most
    near no nor not now of on once one or other our over she since some that the their then there these
    they this those though through to today two under unlike until upon van von was we were what when
    where which while who whose with within without y you"""
FUNCTION_WORDS = frozenset(_FUNCTION_WORDS.split())


def content_words(text: str) -> set[str]:
    """In lower case, and without words such as `of`."""
    return set(re.findall(r"\w+", text.lower())) - FUNCTION_WORDS
