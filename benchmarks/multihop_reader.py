"""One fixed reader, an encoder-decoder model, which answers from whatever passages a searcher fetched."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import transformers

from nanocapo import distributed
from nanocapo.config import Config
from nanocapo.model import compute_dtype
from nanocapo.records import Episode

PASSAGE_WORDS = 100
BATCH = 8
GATHER_SECONDS = 0.05  # for which a request waits, so that others join its batch


class Reader:
    """Its answers are greedy, and each prompt is read once."""

    def __init__(self, name: str, config: Config) -> None:
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, dtype=compute_dtype(config))
        self.model = model.to(distributed.pick_device(config.device))
        self.answers: dict[str, str] = {}

    def answer(self, prompts: list[str]) -> list[str]:
        todo = sorted(set(prompts) - set(self.answers))
        todo.sort(key=len)  # so that little is padding
        for start in range(0, len(todo), BATCH):
            batch = todo[start : start + BATCH]
            inputs = self.tokenizer(batch, return_tensors="pt", padding=True, return_token_type_ids=False)
            ids = self.model.generate(**inputs.to(self.model.device), max_new_tokens=12, do_sample=False)
            texts = self.tokenizer.batch_decode(ids, skip_special_tokens=True)
            self.answers.update(zip(batch, texts))
        return [self.answers[prompt] for prompt in prompts]


def reader_prompt(episode: Episode) -> str:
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
                answer, *_ = reader.answer([prompt, *others])
            message = {"role": "assistant", "content": answer}
            choice = {"index": 0, "message": message, "finish_reason": "stop"}
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [choice]}).encode())

        def log_message(self, *arguments: Any) -> None:
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 256  # a whole rollout connects at once

    server = Server(("127.0.0.1", port), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
