"""The text side of RAMP: find a passage's salient spans, and keep those that it does not give away.

`find_spans` is a set of rules for English prose that would sooner miss a span than cut one badly.
`usable_spans` judges candidates from anywhere, and any subset of what it keeps makes a valid task.
"""

import functools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import dropwhile, islice, pairwise

from nanocapo.records import Passage
from nanocapo.search.terms import FUNCTION_WORDS

MASK = "[mask]"
MAX_CANDIDATES = 256  # judged for one passage; each costs a scan of the text, so this keeps time linear
MAX_SPAN_CHARACTERS = 80
STEM = 5  # letters: crude, but enough to tie "Canada" to "Canadian"

_MONTHS = "January February March April May June July August September October November December"
_LINKS = "of the for de del della di da do du des la le van von der den bin ibn al y upon"  # inside names
_SENTENCE_OPENERS = FUNCTION_WORDS | {"how", "why", "do", "did", "does", "name"}
# Seeing one of these elsewhere says little about a name. Common surnames (Hall, Park, King) are left out.
_GENERIC_WORDS = f"""{_MONTHS.lower()} university college school institute academy museum company
    corporation group records studios pictures film films festival award awards party council association
    society department services league cup championship club team county district province state states city
    river lake island islands mountains airport station war battle army national international united new
    north south east west million billion""".split()
_TOO_PLAIN = f"""{_MONTHS.lower()} monday tuesday wednesday thursday friday saturday sunday american british
    english french german italian spanish russian chinese japanese indian canadian australian european african
    greek latin dutch irish christian president chairman director governor earth god jr sr inc ltd""".split()

_MONTH = f"(?:{_MONTHS.replace(' ', '|')})"
_YEAR = r"(?:1\d{3}|20\d\d)"
_DATE = re.compile(
    rf"\b(?:\d\d?(?:st|nd|rd|th)? {_MONTH},? \d{{3,4}}|{_MONTH}(?: \d\d?(?:st|nd|rd|th)?,?)? \d{{3,4}}"
    rf"|\d\d? {_MONTH}|{_MONTH} \d\d?)\b"
)
_NUMBER = re.compile(
    rf"(?<![^\s(])(?:{_YEAR}(?![\w/%]|[.,]\d| ?[-–—] ?\d\d\b)"  # a year, but not half of "1850-51"
    r"|[$£€]?\d[\d,.]{0,14}\d%?(?: [mb]illion)?(?= [a-z]{2}))"  # an amount of something
)
_CAPITAL = "[" + "".join(filter(str.isupper, map(chr, range(0x2000)))) + "]"
_LETTERS = r"[\w\u0300-\u036f]"
_NAME_WORD = (
    rf"(?:(?:{_CAPITAL}\.)++(?!\w)|(?:St|Mt|Dr|Mrs?|Jr|Sr|Lt|Gen|Col|Rev|Bros)\."
    rf"|(?:d['’]|[ae]l-)?{_CAPITAL}{_LETTERS}*+(?:[-–'’&.]{_LETTERS}++)*+)"
)
_NAME = re.compile(
    rf"(?<![\w'’-]){_NAME_WORD}(?: (?:(?:{_LINKS.replace(' ', '|')}|&) ){{0,2}}{_NAME_WORD})*+"
    r"(?: \d{1,3}(?![\w%-]|[.,]\d| [A-Z]))?"  # Apollo 11
)
_QUOTED = re.compile(r"""(?<![^\s(])(?:"|“|``) ?([^"“”`]{2,200}?)[,.]? ?(?:"|”|'')(?!\w)""")
_BRACKETED = re.compile(r"\((?:[^()]|\([^()]*+\))*+\)|\[[^\[\]]*+\]")


def find_spans(passage: Passage) -> list[str]:
    """Quoted titles, dates, names and numbers, in passage order; none for a stub, a list or a table."""
    text = passage.text
    if not _is_prose(text):
        return []
    found = [match.span(1) for match in _QUOTED.finditer(text) if _is_title(match[1])]
    # Each rule blanks what it has dealt with, so that no later rule takes a piece of it.
    rest = _QUOTED.sub(_blank, text)
    found += [match.span() for match in _DATE.finditer(rest) if len(_words(match[0])[-1]) == 4]
    rest = _DATE.sub(_blank, rest)
    rest = _BRACKETED.sub(_blank, rest)  # pronunciations, translations and converted units
    found += _names(rest)
    rest = _NAME.sub(_blank, rest)
    found += [match.span() for match in _NUMBER.finditer(rest)]
    return list(dict.fromkeys(text[start:end] for start, end in sorted(found)))


def find_names(text: str) -> list[str]:
    """Every run of capitalised words, in order. This would sooner cut a name badly than miss it."""
    names = []
    for match in _NAME.finditer(text):
        words = list(dropwhile(lambda word: word.lower() in _SENTENCE_OPENERS, match[0].split()))
        if words:
            names.append(re.sub("['’]s$", "", " ".join(words)))
    return list(dict.fromkeys(names))


def usable_spans(passage: Passage, candidates: Iterable[str]) -> list[str]:
    """The candidates that can be masked, in passage order. Of two that overlap, the earlier stays."""
    if MASK in f"{passage.title} {passage.text}".lower():
        return []
    shown = f"Title: {passage.title}\n{passage.text} {MASK}"  # all that a task could show
    words = _words(shown)
    letters = "".join(words)
    stems = Counter(word[:STEM] for word in words)
    capitals = "".join(filter(str.isupper, shown))
    acronyms = set(re.findall(r"\b[A-Z]{2,}\b", shown.replace(".", "")))

    def is_hidden(span: str) -> bool:
        whole = "".join(_words(span))  # so that "U.S." gives away "US", and "Indian" gives away "India"
        if not _occurs_once(whole, letters) or "mask" in whole:
            return False
        # "Royal Air Force" and "RAF" give each other away.
        initials = "".join(filter(str.isupper, span))
        abbreviated = capitals.count(initials) > 1 if span.isupper() else initials in acronyms
        return not abbreviated and _has_words_of_its_own(span, stems)

    spans = []
    for span in islice(dict.fromkeys(map(str.strip, candidates)), MAX_CANDIDATES):
        fits = len(span) <= MAX_SPAN_CHARACTERS and ";" not in span and "\n" not in span
        if fits and _stands_alone(span, passage.text) and is_hidden(span):
            spans.append(span)
    kept = []
    end = 0
    for span in sorted(spans, key=lambda span: (passage.text.find(span), -len(span))):
        start = passage.text.find(span)
        if start >= end:
            kept.append(span)
            end = start + len(span)
    return kept


def _is_prose(text: str) -> bool:
    words = text.split()
    lower_case = sum(word[0].islower() for word in words)
    has_sentence = "." in text or len(words) >= 30
    return len(words) >= 5 and lower_case >= 0.3 * len(words) and has_sentence and "refer to:" not in text


def _is_title(quoted: str) -> bool:
    """As opposed to quoted speech."""
    words = quoted.split()
    telling = [word for word in words if word not in FUNCTION_WORDS]
    return quoted[0].isupper() and len(words) <= 8 and not any(word[0].islower() for word in telling)


def _names(text: str) -> Iterator[tuple[int, int]]:
    """Runs of capitalised words, less those that may be common words or parts of a longer name."""
    matches = list(_NAME.finditer(text))
    skipped = set()
    for left, right in pairwise(matches):
        gap = text[left.end() : right.start()]
        one_name = re.search(" (of|for) ", left[0]) or right[0].split()[-1].lower() in _GENERIC_WORDS
        is_place = text.endswith((" in ", " at ", " near "), 0, left.start())
        if gap in (": ", " - ", "/", " -- ") or (gap in (" and ", " and the ") and one_name):
            skipped |= {left.start(), right.start()}  # Department of Health | and | Human Services
        elif gap == ", " and (is_place or " " not in right[0]):
            skipped.add(right.start())  # "Detroit, [mask]" needs no search
    for match in matches:
        words = re.sub("['’]s$", "", match[0]).split(" ")
        end = match.start() + len(" ".join(words))
        before = text[max(match.start() - 12, 0) : match.start()]
        after = text[end : end + 20]
        opens_sentence = not before.strip() or re.search(r"""[.!?:\n]["”')]*\s*$""", before)
        if opens_sentence:
            words = _without_opener(words, after)
        name = " ".join(words)
        if match.start() not in skipped and _is_name(name, before, after):
            yield end - len(name), end


def _without_opener(words: list[str], after: str) -> list[str]:
    """Any word has a capital at the start of a sentence, so there a name needs more evidence."""
    if words[0].lower() in FUNCTION_WORDS:
        return list(dropwhile(lambda word: not word[0].isupper(), words[1:]))
    before_verb = re.match(r" (is|was|has|had|became|built|led|made|taught|won|wrote|\w+ed)\b", after)
    is_subject = before_verb and not words[0].endswith(("ing", "ed", "ly"))
    return words if is_subject and len(words) > 1 and words[1][0].isupper() else []


def _is_name(name: str, before: str, after: str) -> bool:
    telling = set(_words(name)).difference(FUNCTION_WORDS, _GENERIC_WORDS, _TOO_PLAIN)
    if not any(len(word) > 2 for word in telling) or name.count(" ") > 7:
        return False
    if before.endswith(("~ ", "- ", "& ")) or re.match(r" ?[-&]| \d|[!?] [a-z]", after):
        return False  # the name goes on past what was matched
    if any(word.lower() in FUNCTION_WORDS for word in re.findall(r"\. ([A-Z]\w*)(?: |$)", name)):
        return False  # a sentence ended inside it: "in the U.S. The film"
    if " " in name:
        return True
    # A lone capitalised word after an article or before a noun is mostly an adjective: "a Danish poet".
    next_word = re.match(r" (\w+)", after)
    before_noun = next_word and next_word[1] not in FUNCTION_WORDS
    return not before_noun and not re.search(r"\b(an?|the) $", before, re.IGNORECASE)


def _has_words_of_its_own(span: str, stems: Counter[str]) -> bool:
    """Some word of the span stands nowhere else, and no telling one does: "Dask" gives away "Orrin Dask"."""
    inside = Counter(word[:STEM] for word in _words(span))
    words = set(_words(span)) - FUNCTION_WORDS
    repeated = {word for word in words if stems[word[:STEM]] > inside[word[:STEM]]}
    lower_case = _words(" ".join(filter(str.islower, span.split())))
    days_and_initials = {word for word in repeated if len(word) <= (2 if word.isdigit() else 1)}
    telling = repeated.difference(days_and_initials, _GENERIC_WORDS, lower_case)
    return repeated != words and not telling


def _stands_alone(span: str, text: str) -> bool:
    """Whether the span occurs exactly once, and splits no word or number."""
    if not _occurs_once(span, text):
        return False
    start = text.index(span)
    end = start + len(span)
    before = text[max(start - 2, 0) : start]
    after = text[end : end + 2]
    splits_word = re.search(rf"{_LETTERS}\Z", before) or re.match(_LETTERS, after)
    splits_head = span[0].isdigit() and re.fullmatch(r"\d[.,]", before)
    splits_tail = span[-1].isdigit() and re.fullmatch(r"[.,]\d", after)
    return not (splits_word or splits_head or splits_tail)


def _occurs_once(part: str, whole: str) -> bool:
    return bool(part) and 0 <= whole.find(part) == whole.rfind(part)


def _words(text: str) -> list[str]:
    """Without case, accents or punctuation."""
    letters = unicodedata.normalize("NFKD", text).casefold()
    return re.findall(r"[^\W_]+", "".join(map(_plain, letters)))


@functools.cache
def _plain(letter: str) -> str:
    """Unicode does not decompose ł, ø or æ, but their names tell: LATIN SMALL LETTER L WITH STROKE."""
    name = unicodedata.name(letter, "")
    if base := re.fullmatch(r"LATIN SMALL (?:LETTER|LIGATURE) (?:DOTLESS )?(\w\w?)(?: WITH .*)?", name):
        return base[1].lower()
    return "" if unicodedata.combining(letter) else {"ð": "d", "þ": "th", "ə": "a"}.get(letter, letter)


def _blank(match: re.Match[str]) -> str:
    return "~" * len(match[0])
