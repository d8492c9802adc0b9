"""Search by a page's name, as an encyclopedia's search box does. See docs/retrieval.md."""

import re

from support.corpus.spans import content_words, find_names
from support.records import Env, Passage

_LINK = re.compile(r"\[\[([^\[\]]*)\]\]")
_HITS_A_NAME = 5  # among which `find_links` looks for a page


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


async def find_links(text: str, env: Env) -> list[str]:
    """The spans of a text that name a page of the corpus, in order. It takes a search for each name."""
    mentions: list[re.Match[str]] = []
    for name in find_names(text):
        for hit in await env.search(f"[[{name}]]", _HITS_A_NAME):
            page = page_name(hit.title)
            if content_words(page):
                mentions += re.finditer(rf"(?<!\w){re.escape(page)}(?!\w)", text, re.IGNORECASE)

    links = []
    covered_to = 0
    for mention in sorted(mentions, key=lambda mention: (mention.start(), -mention.end())):
        is_part = mention.end() <= covered_to  # as "York" is of "New York"
        if not is_part and not mention[0].islower():
            links.append(mention[0])
            covered_to = mention.end()
    return list(dict.fromkeys(links))
