"""From text to the terms that BM25 matches."""

import re
import unicodedata
from itertools import pairwise
from typing import Any

import bm25s
import regex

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
