"""An invented encyclopedia, generated from a seed, with questions of one to three hops.

No model can answer from memory. Train, valid and test each have entities of their own; one corpus holds all.
In a config: `toy:train`, `toy:valid`, `toy:test`, `toy:corpus`, each with options such as `?seed=1&hops=2`.
"""

import json
import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import cycle, islice, product
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl

from nanocapo.errors import UserError
from nanocapo.storage import cache_folder, digest, write_text

Row = dict[str, Any]
SPLITS = {"train": 4, "valid": 1, "test": 1}  # relative sizes


@dataclass(frozen=True)
class Relation:
    subject: str
    target: str  # a kind of entity, or a kind of plain value, which ends a chain
    facts: tuple[str, ...]  # {} is the target
    questions: tuple[str, ...]  # {} is the subject
    descriptions: tuple[str, ...] = ()  # the target, named through the subject


# fmt: off
RELATIONS = [
    Relation("person", "town", ("was born in {}", "is a native of {}"),
             ("Where was {} born?", "In which town was {} born?"),
             ("the birthplace of {}", "the home town of {}")),
    Relation("person", "company", ("works for {}", "is employed by {}"),
             ("Which company employs {}?", "Who does {} work for?"), ("the employer of {}",)),
    Relation("company", "person", ("was founded by {}", "was started by {}"),
             ("Who founded {}?", "Who started {}?"), ("the founder of {}",)),
    Relation("company", "year", ("opened in {}", "dates from {}"),
             ("In what year did {} open?", "When did {} open?")),
    Relation("town", "person", ("is governed by {}", "has {} as its mayor"),
             ("Who governs {}?", "Who is the mayor of {}?"), ("the mayor of {}",)),
    Relation("town", "river", ("lies on the river {}", "stands by the river {}"),
             ("Which river flows through {}?", "On which river is {}?")),
]
# fmt: on
INTRODUCTIONS = {
    "person": ("a painter", "a sailor", "a doctor", "a poet", "a baker", "a judge"),
    "company": ("a bank", "a shipyard", "a brewery", "a publisher"),
    "town": ("a town", "a market town", "a port", "a village"),
}


@dataclass(eq=False)
class Entity:
    name: str
    kind: str
    links: dict[Relation, "Entity"] = field(default_factory=dict)


def make_world(
    seed: int = 0, hops: int = 3, size: int = 100, min_hops: int = 1
) -> tuple[list[Row], dict[str, list[Row]]]:
    """Passages, and questions by split. A held-out split has `size` entities a kind, and a question each."""
    if not (1 <= min_hops <= hops <= 3 and 5 <= size <= 1000):
        raise ValueError("hops are from 1 to 3, and size is from 5 to 1000")
    rng = random.Random(seed)
    # Distinct words with endings that a stemmer leaves alone, so that a name finds its own article.
    endings = ("k", "th", "x", "sh", "v", "z", "nd", "rn")
    words = list(map("".join, product("BDFGHKLMNPRSTVZ", "aeiou", "bdklmnrstv", "aeiou", endings)))
    rng.shuffle(words)
    names = iter(words)

    passages = []
    questions = {}
    for split, scale in SPLITS.items():
        entities = _entities(rng, names, size * scale)
        passages += [_passage(rng, entity) for entity in entities]
        passages += [_distractor(rng, next(names), entities) for _ in range(size * scale)]
        # Its own generator, so that the corpus does not depend on `hops`.
        question_rng = random.Random(f"{seed} {split}")
        questions[split] = _questions(question_rng, entities, split, range(min_hops, hops + 1))
    rng.shuffle(passages)
    return passages, questions


def _entities(rng: random.Random, names: Iterator[str], count: int) -> list[Entity]:
    kinds = {}
    for kind in *INTRODUCTIONS, "river":
        kinds[kind] = [Entity(name, kind) for name in islice(names, count)]
    kinds["year"] = [Entity(str(rng.randrange(1700, 2000)), "year") for _ in range(count)]
    for relation in RELATIONS:
        for entity in kinds[relation.subject]:
            entity.links[relation] = rng.choice(kinds[relation.target])
    return [entity for kind in INTRODUCTIONS for entity in kinds[kind]]


def _passage(rng: random.Random, entity: Entity) -> Row:
    facts = [rng.choice(relation.facts).format(target.name) for relation, target in entity.links.items()]
    rng.shuffle(facts)
    introduction = rng.choice(INTRODUCTIONS[entity.kind])
    pronoun = "who" if entity.kind == "person" else "that"
    return _article(entity.name, f"{introduction} {pronoun} {' and '.join(facts)}")


def _distractor(rng: random.Random, name: str, entities: list[Entity]) -> Row:
    """It mentions real entities and the words of our questions, and answers none of them."""
    first, second = rng.sample(entities, 2)
    plot = rng.choice(["a mayor born by a river", "the founder of a company", "a town that opened its gates"])
    return _article(name, f"a play about {plot}, {first.name} and {second.name}")


def _article(name: str, description: str) -> Row:
    return {"id": name, "title": name, "text": f"{name} is {description}."}


def _questions(rng: random.Random, entities: list[Entity], split: str, lengths: range) -> list[Row]:
    rows: list[Row] = []
    for entity, hops in zip(rng.sample(entities, len(entities)), cycle(lengths)):
        chain = [entity.name]
        phrase = entity.name
        for _ in range(hops - 1):
            if onward := [relation for relation in _unvisited(entity, chain) if relation.descriptions]:
                relation = rng.choice(onward)
                phrase = rng.choice(relation.descriptions).format(phrase)
                entity = entity.links[relation]
                chain.append(entity.name)
        relation = rng.choice(_unvisited(entity, chain))
        row = {
            "id": f"{split}-{len(rows)}",
            "dataset": f"toy-{len(chain)}hop",
            "question": rng.choice(relation.questions).format(phrase),
            "golden_answers": [entity.links[relation].name],
            "supporting_ids": chain,
            "supporting_titles": chain,
        }
        rows.append(row)
    return rows


def _unvisited(entity: Entity, chain: list[str]) -> list[Relation]:
    return [relation for relation, target in entity.links.items() if target.name not in chain]


def toy_file(path: str) -> Path:
    """The JSONL file for a `toy:` path."""
    part, _, query = path.removeprefix("toy:").partition("?")
    try:
        options = {key: int(value) for key, value in parse_qsl(query, keep_blank_values=True)}
        passages, questions = make_world(**options)
        rows = passages if part == "corpus" else questions[part]
    except (KeyError, TypeError, ValueError):
        raise UserError(
            f"{path} is not a toy path; write toy:train, toy:valid, toy:test or toy:corpus, "
            "perhaps with ?seed=0&min_hops=1&hops=3&size=100 (hops 1 to 3, size 5 to 1000)"
        ) from None
    text = "".join(json.dumps(row) + "\n" for row in rows)
    file = cache_folder() / "toy" / digest(text) / f"toy-{part}.jsonl"
    if not file.exists():
        write_text(file, text)
    return file
