"""Ask a trained agent a question, in the harness that it was trained in, and print its steps.

python ask.py runs/quickstart "Who does the founder of Bubov work for?" [key.sub=value ...]
"""

import textwrap

from nanocapo import flags

if __name__ == "__main__":
    flags.ask()  # answers --help before the slow imports

from nanocapo.config import find_model, load_settings
from nanocapo.errors import ServiceError, printable, run_command
from nanocapo.plugins import as_trained
from nanocapo.records import Episode, Task
from nanocapo.rollout import rollout
from nanocapo.runtime import Runtime


def transcript(episode: Episode) -> str:
    lines = []
    for number, call in enumerate([None, *episode.calls]):  # a harness may search before any call
        if call:
            lines.append(f"{call.session}: {call.text.strip()}")
        for search in episode.searches:
            if search.after == number:
                lines.append(f"    search: {search.query}")
                for passage in search.passages:
                    shown = textwrap.shorten(f"{passage.title}: {passage.text}", 160)
                    lines.append("      " + shown)
    lines.append(f"answer: {episode.answer}" if episode.status == "ok" else f"no answer: {episode.status}")
    return printable("\n".join(lines))


def main() -> None:
    args = flags.ask()

    config = load_settings(find_model(args.model), args.overrides)
    runtime = Runtime(as_trained(config, args.overrides))
    [episode] = rollout(runtime, [Task("asked", args.question, [])], "ask", greedy=True, score=False)
    if episode.void:
        raise ServiceError(episode.error)
    print(transcript(episode))


if __name__ == "__main__":
    run_command(main)
