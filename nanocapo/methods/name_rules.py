"""Label-free ways to pick the names to search for next: the baselines and teachers of multihop.py."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from nanocapo.methods.spans import find_names
from nanocapo.records import Env
from nanocapo.search.terms import content_words, page_name

# "asked" is a name in the question, "read" one in the first passage, and "latest" one in the newest.
Rule = Literal[
    "more",
    "asked",
    "read",
    "all_read",
    "asked_or_read",
    "asked_or_all_read",
    "latest",
    "all_latest",
    "asked_or_latest",
    "asked_or_all_latest",
]


@dataclass
class Sight:
    """What a searcher has before it on one turn."""

    question: str
    openings: list[str]  # as much as it was shown of each passage, oldest first
    titles: list[str]
    replies: list[str]  # its own, so far

    def choose(self, rule: Rule) -> list[str]:
        """The names to search for; none means the last query's next hit."""
        asked = self._asked()
        read = self._read(self.openings[0])
        latest = self._read(self.openings[-1])
        choices = {
            "more": [],
            "asked": asked[:1],
            "read": full_names(read)[:1],
            "all_read": read,
            "asked_or_read": full_names(asked + read)[:1],
            "asked_or_all_read": full_names(asked)[:1] or full_names(read),
            "latest": full_names(latest)[:1],
            "all_latest": latest,
            "asked_or_latest": full_names(asked + latest)[:1],
            "asked_or_all_latest": full_names(asked)[:1] or full_names(latest),
        }
        return choices[rule]

    def names(self) -> list[str]:
        """Every name in view that is not yet found or searched for."""
        names = self._asked()
        for opening in self.openings:
            names += self._read(opening)
        return list(dict.fromkeys(names))

    async def links(self, env: Env) -> list[str]:
        """The spans in view that name a page not yet fetched. It takes a search for each name."""
        fetched = [content_words(page_name(title)) for title in self.titles]
        links = await find_links("\n".join([self.question, *self.openings]), env)
        return [link for link in links if content_words(link) not in fetched]

    def _asked(self) -> list[str]:
        found = self._found()
        return [name for name in self._untried(self.question) if not content_words(name) <= found]

    def _read(self, opening: str) -> list[str]:
        known = self._found() | content_words(self.question)
        return [name for name in self._untried(opening) if content_words(name).isdisjoint(known)]

    def _found(self) -> set[str]:
        return content_words(" ".join(self.titles))

    def _untried(self, text: str) -> list[str]:
        said = " ".join(self.replies)
        return [name for name in find_names(text) if name not in said]


def full_names(names: Sequence[str]) -> list[str]:
    """A name of several words is less often a mere place or adjective."""
    return [name for name in names if " " in name]


_HITS_A_NAME = 5  # among which `find_links` looks for a page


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
