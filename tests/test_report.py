"""report.html, read back with the standard library's parser."""

import base64
import io
from dataclasses import dataclass, field
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from matplotlib.colors import to_hex
from matplotlib.image import imread

from nanocapo.records import ACTION, ARGS, Call, Episode, Passage, Search, write_episodes
from nanocapo.run.report import write_report
from nanocapo.storage import write_json, write_rows


@dataclass
class Node:
    tag: str
    attributes: dict
    children: list = field(default_factory=list)

    @property
    def text(self):
        return "".join(child if isinstance(child, str) else child.text for child in self.children)

    def walk(self):
        for child in self.children:
            if isinstance(child, Node):
                yield child
                yield from child.walk()

    def find(self, name):
        """Descendants with this tag or class."""
        return [node for node in self.walk() if name in (node.tag, *node.attributes.get("class", "").split())]


class Parser(HTMLParser):
    def __init__(self):
        super().__init__()
        self.open = [Node("page", {})]

    def handle_starttag(self, tag, attributes):
        node = Node(tag, dict(attributes))
        self.open[-1].children.append(node)
        if tag not in ("meta", "img"):
            self.open.append(node)

    def handle_endtag(self, tag):
        assert self.open.pop().tag == tag

    def handle_data(self, data):
        self.open[-1].children.append(data)


def report(run):
    write_report(run)
    parser = Parser()
    parser.feed((run / "report.html").read_text(encoding="utf-8"))
    (page,) = parser.open
    return page


def words(node):
    return " ".join(node.text.split())


def image_bytes(node):
    return base64.b64decode(node.attributes["src"].split(",")[1])


def call(session, parent, text):
    return Call("agent", session, parent, [], text=text)


def test_an_empty_run_has_a_report(tmp_path):
    assert "Nothing has been recorded" in report(tmp_path / "new").text


def test_charts_are_drawn_for_what_was_logged(tmp_path):
    rows = [
        {"stage": "warm", "step": 1, "loss": 2.0, "tokens_flat": 300, "tokens_trie": 100},
        {"stage": "warm", "step": 2, "loss": 0.5, "tokens_flat": 100, "tokens_trie": 60},
        {"stage": "rl", "step": 0, "valid/em": 0.25},
        {"stage": "rl", "step": 1, "loss": float("nan"), "kl": None, "action/think": 1.0},
    ]
    write_rows(tmp_path / "metrics.jsonl", rows)
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"stage": "rl", "st')  # a row still being written
    page = report(tmp_path)
    assert {words(chart.find("h3")[0]): words(chart.find("legend")[0]) for chart in page.find("figure")} == {
        "Held-out score": "em 0.25",
        "Action mix": "think 1",
        "Tokens saved by the trie": "tokens_flat 100 tokens_trie 60",
        "Loss": "loss 0.5",
    }
    assert "the trie saved 60% of tokens" in page.text


def test_stages_stand_in_the_order_that_they_ran(tmp_path):
    write_rows(tmp_path / "metrics.jsonl", [{"stage": "second", "step": 3}])
    (tmp_path / "warm/model").mkdir(parents=True)
    (tmp_path / "just_begun/episodes").mkdir(parents=True)
    write_json(tmp_path / "warm/eval/summary.json", {"n": 200, "em": 0.0, "f1": 0.5})
    assert [words(card) for card in report(tmp_path).find("a")] == [
        "warm 0.000 EM 0.500 F1 on 200 test questions",
        "second step 3 No test score.",
        "just_begun No test score.",
    ]


def test_the_heat_map_colours_each_unit_as_its_legend_says(tmp_path):
    units = {"action": [[0, 1], []], "args": [[1, 2], [3]]}
    routing = {"mode": "units", "model": "m", "width": 4, "units": units, "weights": None}
    write_json(tmp_path / "rl/routing.json", routing)
    page = report(tmp_path)
    legend = {
        key.find("i")[0].attributes["style"][-7:]: words(key) for key in page.find("legend")[0].find("span")
    }
    pixels = imread(io.BytesIO(image_bytes(page.find("img")[0])))
    assert [[legend[to_hex(pixel)] for pixel in layer] for layer in pixels] == [
        ["action only 12.5%", "both 12.5%", "args only 25.0%", "neither 50.0%"],
        ["neither 50.0%", "neither 50.0%", "neither 50.0%", "args only 25.0%"],
    ]


def test_a_stacked_charts_legend_gives_the_shares_of_its_last_step(tmp_path):
    rows = [
        {"stage": "rl", "step": 1, "status/ok": 0.25, "status/malformed": 0.75},
        {"stage": "rl", "step": 2, "status/ok": 1.0},
    ]
    write_rows(tmp_path / "metrics.jsonl", rows)
    assert words(report(tmp_path).find("legend")[0]) == "ok 1 malformed 0"


@pytest.mark.parametrize("further", [{}, {"reasoning": [[3]]}])
def test_a_further_route_is_said_not_to_be_drawn(further, tmp_path):
    units = {"action": [[0]], "args": [[1]], **further}
    write_json(tmp_path / "rl/routing.json", {"mode": "units", "model": "m", "width": 4, "units": units})
    assert ("Only action and args are drawn" in report(tmp_path).text) == bool(further)


def test_layer_weights_are_tabled(tmp_path):
    weights = {"action": [1.2, 0.8], "args": [0.99, 1.01]}
    routing = {"mode": "layers", "model": "m", "width": 4, "units": None, "weights": weights}
    write_json(tmp_path / "rl/routing.json", routing)
    rows = [words(row) for row in report(tmp_path).find("tr")]
    assert rows[1:] == ["action 1.20 0.80", "args 0.99 1.01"]


@pytest.mark.parametrize("last_parent", [0, 3])
def test_a_session_continues_as_siblings_and_another_nests(tmp_path, last_parent):
    calls = [
        call("central", None, "delegate"),
        call("one", 0, "search"),
        call("two", 0, "other report"),
        call("one", 1, "report"),
        call("central", last_parent, "finish"),
    ]
    write_episodes(tmp_path / "rl/episodes/step-000001.jsonl", [Episode("t", "q", calls=calls)])
    branches = [[reply.text for reply in branch.find("pre")] for branch in report(tmp_path).find("branch")]
    assert branches == [
        ["delegate", "search", "report", "other report", "finish"],
        ["search", "report"],
        ["other report"],
    ]


def test_tokens_are_coloured_by_route_beside_their_advantage(tmp_path):
    trained = Call("agent", "agent", None, [], trained=True, advantage=-0.75, process_reward=0.5)
    trained.pieces, trained.routes = ["<", "sea", "rch", ">", " x"], [ARGS, ACTION, ACTION, ARGS, ARGS]
    write_episodes(tmp_path / "rl/episodes/step-000001.jsonl", [Episode("t", "q", calls=[trained])])
    (drawn,) = report(tmp_path).find("call")
    spans = [(span.attributes["class"], span.text) for span in drawn.find("pre")[0].find("span")]
    assert spans == [("args", "<"), ("action", "search"), ("args", "> x")]
    assert [chip.text for chip in drawn.find("chip")] == ["advantage -0.75", "process reward +0.50"]


def test_whole_groups_with_differing_rewards_come_from_the_first_and_last_file(tmp_path):
    for step in (1, 2, 3):
        episodes = [
            Episode("t", f"step {step} group {group}", group=group, reward=reward)
            for group in range(30)
            for reward in {7: [0, 0.5, 0.5, None], 20: [0, 1, 1, 1]}.get(group, [1, 1, 1, 1])
        ]
        write_episodes(tmp_path / f"rl/episodes/step-{step:06}.jsonl", episodes)
    cards = report(tmp_path).find("section")[0].find("card")
    assert [(card.find("h3")[0].text, len(card.find("episode"))) for card in cards] == [
        ("step 1 group 20", 4),
        ("step 1 group 7", 4),
        ("step 3 group 20", 4),
        ("step 3 group 7", 4),
    ]


def test_a_huge_group_of_deep_episodes_is_cut_but_keeps_its_extremes(tmp_path):
    calls = [call(str(i), i - 1 if i else None, "deeper") for i in range(100)]
    episodes = [Episode("t", "q", reward=reward, calls=calls) for reward in range(20)]
    write_episodes(tmp_path / "rl/episodes/step-000001.jsonl", episodes)
    page = report(tmp_path)
    assert [chip.text for chip in page.find("reward")[:2]] == ["reward 19", "reward 0"]
    assert len(page.find("call")) == 8 * 40


def test_a_damaged_record_is_named_on_the_page(tmp_path):
    (tmp_path / "rl/episodes").mkdir(parents=True)
    (tmp_path / "rl/episodes/step-000001.jsonl").write_text("not json\n")
    assert "step-000001.jsonl:1 is damaged" in report(tmp_path).find("problem")[0].text


def test_markup_in_any_field_shows_as_text_and_nothing_is_fetched(tmp_path):
    planted = []

    def markup(name):
        planted.append(f"\"'><script>{name} $\\x$ &amp;")
        return planted[-1]

    run, stage = tmp_path / markup("run"), markup("stage")
    messages = [
        {"role": markup("speaker"), "content": markup("prompt")},
        {"role": "assistant", "content": None},
    ]
    calls = [
        Call(markup("role"), markup("session"), None, messages, text=markup("reply") + "</pre></script>"),
        Call("agent", "s", 0, [], trained=True, pieces=[markup("piece")], routes=[ACTION]),
    ]
    episode = Episode(markup("id"), markup("question"), [markup("gold")], calls=calls)
    episode.status, episode.error, episode.answer = markup("status"), markup("error"), markup("answer")
    episode.reward_parts = {markup("part"): 1.0}
    episode.searches = [Search(markup("query"), [Passage("1", markup("title"), markup("passage"))])]
    write_episodes(run / stage / "episodes" / f"{markup('file')}.jsonl", [episode])
    write_rows(run / "metrics.jsonl", [{"stage": stage, "step": 1, f"action/{markup('action')}": 1.0}])
    weights = {"action": [1.0], "args": [1.0]}
    write_json(
        run / stage / "routing.json", {"mode": markup("mode"), "model": markup("model"), "weights": weights}
    )

    page = report(run)
    assert not page.find("script")
    assert [text for text in planted if text not in page.text] == []
    links = [
        node.attributes[key] for node in page.walk() for key in ("src", "href") if key in node.attributes
    ]
    assert all(link.startswith(("data:image/", "#")) for link in links)
    chart = ElementTree.fromstring(image_bytes(page.find("img")[0]))
    assert stage in chart.itertext()
