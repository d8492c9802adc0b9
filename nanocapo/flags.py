"""The flags of the commands that need torch, kept apart so that --help need not wait for its import."""

import argparse
from collections.abc import Sequence
from pathlib import Path


def train(arguments: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Train the stages of a config.")
    parser.add_argument("--config", required=True, help="a YAML file, or the name of a shipped one")
    parser.add_argument("overrides", nargs="*", metavar="key.sub=value", help="or stages.NAME.key=value")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--resume", action="store_true", help="go on from the last checkpoint")
    mode.add_argument("--from-stage", metavar="NAME", help="train from this stage on, reusing those before")
    parser.add_argument("--from-run", type=Path, metavar="DIR", help="where those stages are (default: out)")
    parser.add_argument("--dry-run", action="store_true", help="check the config and estimate memory")
    return parser.parse_intermixed_args(None if arguments is None else list(map(str, arguments)))


def sweep() -> argparse.Namespace:
    from nanocapo.run.scores import MEASURES

    parser = argparse.ArgumentParser(description="Train several arms and seeds, and compare them.")
    parser.add_argument("--config", required=True, action="append", metavar="FILE")
    parser.add_argument("--vary", action="append", default=[], metavar="KEY=A,B")
    parser.add_argument("--seeds", type=int, default=3, metavar="N", help="0 to N - 1 (default: 3)")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument("--metric", choices=MEASURES, help="the score to lead with (default: by the reward)")
    parser.add_argument("overrides", nargs="*", metavar="key.sub=value", help="for every arm")
    return parser.parse_intermixed_args()


def ask() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Ask a trained agent a question, and print its steps.")
    parser.add_argument("model", type=Path, help="the folder of a run, a stage or its model")
    parser.add_argument("question")
    parser.add_argument("overrides", nargs="*", metavar="key.sub=value")
    return parser.parse_args()


def serve() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Serve a trained model at an OpenAI-compatible endpoint.")
    parser.add_argument("model", type=Path, help="the folder of a run, a stage or its model")
    parser.add_argument("overrides", nargs="*", metavar="key.sub=value")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--api-key-env", metavar="VARIABLE", help="holds the key that clients must send")
    return parser.parse_intermixed_args()


def capo() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Probe recorded episodes and write a CAPO routing file.")
    parser.add_argument("--config", required=True)
    parser.add_argument("--episodes", type=Path, required=True, help="a stage's episodes folder")
    parser.add_argument("--out", type=Path, required=True, help="the file to write, for capo.file")
    parser.add_argument("--stage", help="probe this stage's starting weights (default: the last with CAPO)")
    parser.add_argument("overrides", nargs="*", metavar="key.sub=value")
    return parser.parse_intermixed_args()
