"""YAML as configs need it: 1e-5 is a number, a repeated key is a mistake, and aliases cannot explode."""

import re
from typing import Any

import yaml

from support.errors import UserError

MAX_DEPTH = 32
MAX_SIZE = 2**20  # characters, with every alias written out


class _Loader(yaml.SafeLoader):
    def construct_document(self, node: yaml.Node) -> Any:
        _check_size(node)
        return super().construct_document(node)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, AttributeError, KeyError):  # such as 2024-13-04, which looks like a date
            kind = node.tag.rpartition(":")[2]
            raise _mistake(
                f"{str(node.value)[:40]} is not a valid {kind}, so it needs quotes", node
            ) from None

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else []:
            if str(key.value) in seen:
                raise _mistake(f"{key.value} is set twice", key)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), None)


def _mistake(problem: str, node: yaml.Node) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


def _check_size(root: yaml.Node) -> None:
    size = 0
    waiting = [(root, 1)]
    while waiting:
        node, depth = waiting.pop()
        if depth > MAX_DEPTH:
            raise _mistake(f"it is nested more than {MAX_DEPTH} deep, or an anchor holds itself", node)
        size += 1 + len(node.value)
        if size > MAX_SIZE:
            raise _mistake(f"it is over {MAX_SIZE:,} characters with its aliases written out", node)
        if isinstance(node, yaml.SequenceNode):
            waiting += [(item, depth + 1) for item in node.value]
        elif isinstance(node, yaml.MappingNode):
            for key, value in node.value:
                waiting += [(key, depth + 1), (value, depth + 1)]


def parse_yaml(text: str | bytes, where: str) -> Any:
    if len(text) > MAX_SIZE:
        raise UserError(f"{where} is over {MAX_SIZE:,} characters, too long for a config; check the path")
    try:
        return yaml.load(text, _Loader)
    except RecursionError:
        raise UserError(f"{where[:200]} is nested more than {MAX_DEPTH} deep; flatten it") from None
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        line = f":{mark.line + 1}" if mark else ""
        cause = getattr(error, "problem", None) or str(error).splitlines()[0]
        raise UserError(f"{where}{line}: {cause}; fix the YAML") from None
