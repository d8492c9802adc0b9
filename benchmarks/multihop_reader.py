"""One fixed reader, an encoder-decoder model, which answers from whatever passages a searcher fetched."""

import functools
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import torch
import transformers
from tqdm import tqdm

from nanocapo import distributed
from nanocapo.config import Config
from nanocapo.model import compute_dtype
from nanocapo.records import Episode
from nanocapo.storage import append_rows, digest, read_rows

PASSAGE_WORDS = 100
BATCH = 8
GATHER_SECONDS = 0.05  # for which a request waits, so that others join its batch


class Reader:
    """Its answers are greedy, and kept in the file `cache`. The model is loaded only for a new prompt."""

    def __init__(self, name: str, cache: Path, config: Config) -> None:
        self.name = name
        self.cache = cache
        self.config = config
        self.answers = {row["key"]: row["answer"] for row in read_rows(cache)}

    @functools.cached_property
    def tokenizer(self) -> Any:
        return transformers.AutoTokenizer.from_pretrained(self.name)

    @functools.cached_property
    def model(self) -> Any:
        dtype = compute_dtype(self.config)
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(self.name, dtype=dtype)
        return model.to(distributed.pick_device(self.config.device))

    def answer(self, prompts: list[str], quiet: bool = False) -> list[str]:
        todo = {prompt for prompt in prompts if digest(self.name, prompt) not in self.answers}
        ordered = sorted(todo, key=lambda prompt: (len(prompt), prompt))  # so that little is padding
        for start in tqdm(range(0, len(ordered), BATCH), "reading", leave=False, disable=quiet or None):
            self._generate(ordered[start : start + BATCH])
        return [self.answers[digest(self.name, prompt)] for prompt in prompts]

    @torch.no_grad()
    def _generate(self, prompts: list[str]) -> None:
        inputs = self.tokenizer(prompts, return_tensors="pt", padding=True, return_token_type_ids=False)
        ids = self.model.generate(**inputs.to(self.model.device), max_new_tokens=12, do_sample=False)
        rows = []
        for prompt, answer in zip(prompts, self.tokenizer.batch_decode(ids, skip_special_tokens=True)):
            self.answers[digest(self.name, prompt)] = answer
            rows.append({"key": digest(self.name, prompt), "answer": answer})
        append_rows(self.cache, rows)


def read_all(episodes: list[Episode], reader: Reader) -> list[str]:
    return reader.answer([_prompt(episode) for episode in episodes])


def _prompt(episode: Episode) -> str:
    """Passages are sorted, so that an answer depends on which were fetched and not on their order."""
    lines = []
    for passage in episode.passages:
        lines.append(f"{passage.title}: {' '.join(passage.text.split()[:PASSAGE_WORDS])}")
    return "\n".join([*sorted(lines), f"Answer from the text above. {episode.question}"])


def serve_reader(reader: Reader, port: int) -> None:
    """Put it at a chat endpoint on loopback until this process ends, so that it can serve a role."""
    waiting: list[str] = []
    lock = threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            prompt = "\n".join(message["content"] for message in request["messages"])
            waiting.append(prompt)
            time.sleep(GATHER_SECONDS)
            with lock:  # the first to get here answers all that wait, and the rest find theirs in the cache
                others = [waiting.pop() for _ in range(len(waiting))]
                answer, *_ = reader.answer([prompt, *others], quiet=True)
            choice = {
                "index": 0,
                "message": {"role": "assistant", "content": answer},
                "finish_reason": "stop",
            }
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [choice]}).encode())

        def log_message(self, *arguments: Any) -> None:
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 256  # a whole rollout connects at once

    _ = reader.tokenizer, reader.model  # loaded now, so that a mistake shows before any training
    threading.Thread(target=Server(("127.0.0.1", port), Handler).serve_forever, daemon=True).start()
