"""Serve a trained model at an OpenAI-compatible endpoint: the one that outside agents train through.

    python serve.py runs/quickstart [--port 8000] [key.sub=value ...]

A request's model name picks a role, such as `central`. Replies are greedy unless it sets a temperature.
"""

import asyncio
import ipaddress
import os
import secrets
import sys

from nanocapo import flags

if __name__ == "__main__":
    flags.serve()  # answers --help before the slow imports

from nanocapo.batcher import Batcher
from nanocapo.chat_server import ANY_KEY, Account, ChatRequest, ChatServer, SearchRequest
from nanocapo.config import find_model, load_settings
from nanocapo.endpoint import Endpoint, listen
from nanocapo.errors import UserError, run_command
from nanocapo.methods.outside import search_for_agent
from nanocapo.plugins import as_trained
from nanocapo.records import Episode, Passage, Reply
from nanocapo.rollout import EpisodeEnv
from nanocapo.runtime import Runtime


async def serve(runtime: Runtime, server: ChatServer, key: str) -> None:
    batcher = Batcher()
    endpoints: dict[str, Endpoint] = {}

    def env(seed: int | None = None, temperature: float | None = None) -> EpisodeEnv:
        seed = secrets.randbits(60) if seed is None else seed
        return EpisodeEnv(runtime, batcher, endpoints, 0, seed, temperature or 0.0, Episode("", ""))

    async def chat(request: ChatRequest) -> Reply:
        return await env(request.seed, request.temperature).chat(request.chat, **request.options)

    async def search(request: SearchRequest) -> list[Passage]:
        _ = runtime.retriever  # opened here, where a mistake fails this request and not the batcher
        return await search_for_agent(request, env())

    server.accounts[key] = Account(chat, search, env().roles, recording=False)
    print(f"serving {server.url}", file=sys.stderr, flush=True)
    await batcher.run([asyncio.Event().wait], 1)  # all requests belong to one job, which never ends


def main() -> None:
    args = flags.serve()

    config = load_settings(find_model(args.model), args.overrides)
    runtime = Runtime(as_trained(config, args.overrides))
    key = os.environ.get(args.api_key_env, "") if args.api_key_env else ANY_KEY
    if not key:
        raise UserError("the variable that --api-key-env names is not set; export it")
    listener = listen(args.host, args.port)
    if key == ANY_KEY and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        raise UserError(f"{args.host} is open to other machines; pass --api-key-env")
    _ = runtime.policy.sampler  # loaded now, so that a mistake shows before the first request
    asyncio.run(serve(runtime, ChatServer(listener), key))


if __name__ == "__main__":
    run_command(main)
