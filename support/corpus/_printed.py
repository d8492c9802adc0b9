"""Nested answers and evidence, as they look once a data set has been saved as CSV."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from support.errors import UserError

# Only the layouts' own shapes, since a gold answer may itself be JSON or a matrix.
ANSWERS = re.compile(r"""\[?\{(?s:.*?)["'](answer_start|aliases|target)["']:""")  # SQuAD, TriviaQA, Search-R1
FACTS = re.compile(r"""\[\[["']|\[array\(|\{["'](title|sent_id)["']:""")  # HotpotQA, 2Wiki


def restored(cell: Any, shape: re.Pattern[str], where: str, column: str) -> Any:
    """The structure that a cell was printed from, if it has this shape; else the cell."""
    if not (isinstance(cell, str) and shape.match(cell.strip())):
        return cell
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(cell.strip())
    raise UserError(f"{where}: {column} holds a printed structure that cannot be read; save it as JSONL")
