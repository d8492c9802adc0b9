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
_POSSESSIVE = re.compile("['’]s$")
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
    for date in _DATE.finditer(rest):
        if len(_words(date[0])[-1]) == 4:  # it ends in a year
            found.append(date.span())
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
        words = dropwhile(lambda word: word.lower() in _SENTENCE_OPENERS, match[0].split())
        if name := " ".join(words):
            names.append(_POSSESSIVE.sub("", name))
    return list(dict.fromkeys(names))


def usable_spans(passage: Passage, candidates: Iterable[str]) -> list[str]:
    """The candidates that can be masked, in passage order. Of two that overlap, the earlier stays."""
    text = passage.text
    shown = f"Title: {passage.title}\n{text}"
    if MASK in shown.lower():
        return []
    words = _words(f"{shown} {MASK}")  # all that a task could show
    letters = "".join(words)
    stems = Counter(word[:STEM] for word in words)
    capitals = "".join(filter(str.isupper, shown))
    acronyms = re.findall(r"\b[A-Z]{2,}\b", shown.replace(".", ""))

    spans = []
    distinct = dict.fromkeys(map(str.strip, candidates))
    for span in islice(distinct, MAX_CANDIDATES):
        if len(span) > MAX_SPAN_CHARACTERS or re.search("[;\n]", span):
            continue
        whole = "".join(_words(span))  # so that "U.S." gives away "US", and "Indian" gives away "India"
        if letters.find(whole) != letters.rfind(whole) or "mask" in whole:
            continue
        # "Royal Air Force" and "RAF" give each other away.
        initials = "".join(filter(str.isupper, span))
        abbreviated = capitals.count(initials) > 1 if span.isupper() else initials in acronyms
        if not abbreviated and _stands_alone(span, text) and _has_words_of_its_own(span, stems):
            spans.append(span)

    kept = []
    end = 0
    spans.sort(key=len, reverse=True)  # of two that start together, the longer stays
    for span in sorted(spans, key=text.find):
        start = text.find(span)
        if start >= end:
            kept.append(span)
            end = start + len(span)
    return kept


def _is_prose(text: str) -> bool:
    words = text.split()
    lower_case = sum(word[0].islower() for word in words)
    has_sentence = "." in text or len(words) >= 30
    is_list = lower_case < 0.3 * len(words) or "refer to:" in text
    return len(words) >= 5 and has_sentence and not is_list


def _is_title(quoted: str) -> bool:
    """As opposed to quoted speech."""
    words = quoted.split()
    has_lower_case = any(word[0].islower() for word in set(words) - FUNCTION_WORDS)
    return quoted[0].isupper() and len(words) <= 8 and not has_lower_case


def _names(text: str) -> Iterator[tuple[int, int]]:
    """Runs of capitalised words, less those that may be common words or parts of a longer name."""
    matches = list(_NAME.finditer(text))
    skipped = set()
    for left, right in pairwise(matches):
        gap = text[left.end() : right.start()]
        last_word = right[0].split()[-1].lower()
        one_name = re.search(" (of|for) ", left[0]) or last_word in _GENERIC_WORDS
        is_joined = one_name and gap in (" and ", " and the ")  # Department of Health and Human Services
        is_place = text.endswith((" in ", " at ", " near "), 0, left.start())
        if is_joined or gap in (": ", " - ", "/", " -- "):
            skipped |= {left, right}
        elif gap == ", " and (is_place or " " not in right[0]):
            skipped.add(right)  # "Detroit, [mask]" needs no search
    for match in matches:
        name = _POSSESSIVE.sub("", match[0])
        start = match.start()
        end = start + len(name)
        before = text[max(start - 12, 0) : start]
        after = text[end : end + 20]
        if re.search(r"""(^|[.!?:\n]["”')]*)\s*$""", before):
            name = " ".join(_without_opener(name.split(), after))
        if match not in skipped and _is_name(name, before, after):
            yield end - len(name), end


def _without_opener(words: list[str], after: str) -> list[str]:
    """Any word has a capital at the start of a sentence, so there a name needs more evidence."""
    first, *rest = words
    from_capital = list(dropwhile(lambda word: not word[0].isupper(), rest))
    if first.lower() in FUNCTION_WORDS:
        return from_capital
    before_verb = re.match(r" (is|was|has|had|became|built|led|made|taught|won|wrote|\w+ed)\b", after)
    is_subject = before_verb and not first.endswith(("ing", "ed", "ly"))
    return words if is_subject and rest and rest == from_capital else []


def _is_name(name: str, before: str, after: str) -> bool:
    telling = set(_words(name)).difference(FUNCTION_WORDS, _GENERIC_WORDS, _TOO_PLAIN)
    if not any(len(word) > 2 for word in telling) or name.count(" ") > 7:
        return False
    if before.endswith(("~ ", "- ", "& ")) or re.match(r" ?[-&]| \d|[!?] [a-z]", after):
        return False  # the name goes on past what was matched
    for word in re.findall(r"\. ([A-Z]\w*)(?: |$)", name):
        if word.lower() in FUNCTION_WORDS:
            return False  # a sentence ended inside it: "in the U.S. The film"
    if " " in name:
        return True
    # A lone capitalised word after an article or before a noun is mostly an adjective: "a Danish poet".
    next_word = re.match(r" (\w+)", after)
    before_noun = next_word and next_word[1] not in FUNCTION_WORDS
    return not before_noun and not re.search(r"(?i)\b(an?|the) $", before)


def _has_words_of_its_own(span: str, stems: Counter[str]) -> bool:
    """Some word of the span stands nowhere else, and no telling one does: "Dask" gives away "Orrin Dask"."""
    words = _words(span)
    inside = Counter(word[:STEM] for word in words)
    lower_case = _words(" ".join(filter(str.islower, span.split())))
    has_own = False
    for word in set(words) - FUNCTION_WORDS:
        stem = word[:STEM]
        is_day_or_initial = len(word) <= (2 if word.isdigit() else 1)
        if stems[stem] <= inside[stem]:
            has_own = True
        elif not (is_day_or_initial or word in _GENERIC_WORDS or word in lower_case):
            return False
    return has_own


def _stands_alone(span: str, text: str) -> bool:
    """Whether the span is in the text, and splits no word or number."""
    before, found, after = text.partition(span)
    splits_word = re.match(_LETTERS, before[-1:]) or re.match(_LETTERS, after)
    splits_head = span[0].isdigit() and re.match(r"\d[.,]", before[-2:])
    splits_tail = span[-1].isdigit() and re.match(r"[.,]\d", after)
    return bool(found) and not (splits_word or splits_head or splits_tail)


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
    if unicodedata.combining(letter):
        return ""
    return {"ð": "d", "þ": "th", "ə": "a"}.get(letter, letter)


def _blank(match: re.Match[str]) -> str:
    return "~" * len(match[0])
