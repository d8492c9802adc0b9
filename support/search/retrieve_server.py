"""Serve any search function by Search-R1's protocol: POST /retrieve."""

import asyncio
import json
import socket
import sys
from collections.abc import Callable
from typing import Any, Self

from pydantic import BaseModel, Field, ValidationError, model_validator

from support.errors import ServiceError, UserError, require
from support.records import Passage
from support.sockets import base_url, read_body

MAX_BODY_BYTES = 8 * 2**20
MAX_QUERIES = 8192
MAX_K = 1000
MAX_HITS = 100_000  # queries x topk, which bounds the size of a reply

SearchFunction = Callable[[list[str], int], list[list[Passage]]]


class _Request(BaseModel):
    queries: list[str] = Field(max_length=MAX_QUERIES, fail_fast=True)
    topk: int = Field(ge=0, le=MAX_K)
    return_scores: bool = False

    @model_validator(mode="after")
    def _bounded(self) -> Self:
        if len(self.queries) * self.topk > MAX_HITS:
            raise ValueError(f"queries x topk is over {MAX_HITS}; send fewer queries at a time")
        return self


def make_app(search: SearchFunction, default_k: int) -> Any:
    fastapi = require("fastapi", "serve")
    app = fastapi.FastAPI(openapi_url=None)

    async def retrieve(request: Any) -> Any:
        if (body := await read_body(request, MAX_BODY_BYTES)) is None:
            raise fastapi.HTTPException(413, f"the body is over {MAX_BODY_BYTES} bytes; send less")
        try:
            wanted = _parse(body, default_k)
            results = await asyncio.to_thread(search, wanted.queries, wanted.topk)
        except UserError as error:
            raise fastapi.HTTPException(422, str(error)) from None
        except ServiceError as error:
            raise fastapi.HTTPException(502, str(error)) from None
        result = [[_hit(passage, wanted.return_scores) for passage in hits] for hits in results]
        return fastapi.Response(json.dumps({"result": result}), media_type="application/json")

    app.add_route("/retrieve", retrieve, methods=["POST"])
    return app


def serve(search: SearchFunction, default_k: int, listener: socket.socket) -> None:
    """Answer requests until interrupted."""
    uvicorn = require("uvicorn", "serve")
    server = uvicorn.Server(uvicorn.Config(make_app(search, default_k), log_level="warning"))
    print(f"serving {base_url(listener)}/retrieve", file=sys.stderr, flush=True)
    server.run(sockets=[listener])


def _parse(body: bytes, default_k: int) -> _Request:
    try:
        fields = json.loads(body)
        return _Request.model_validate({**fields, "topk": fields.get("topk") or default_k})
    except ValidationError as error:
        first = error.errors()[0]
        raise UserError(f"{'.'.join(map(str, first['loc'])) or 'request'}: {first['msg']}") from None
    except (ValueError, TypeError, RecursionError):
        raise UserError('the body is not a JSON object; send {"queries": ["..."], "topk": 3}') from None


def _hit(passage: Passage, with_score: bool) -> dict[str, Any]:
    title = passage.title.replace("\n", " ")  # clients take the first line as the title
    document = {"id": passage.id, "contents": f'"{title}"\n{passage.text}'}
    return {"document": document, "score": passage.score} if with_score else document
