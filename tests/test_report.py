"""report.html, read back with the standard library's parser."""

from dataclasses import dataclass, field
from html.parser import HTMLParser

import pytest

from nanocapo.records import ACTION, ARGS, Call, Episode, Passage, Search, Task, write_episodes
from nanocapo.run.report import plot, write_report
from nanocapo.run.scores import score_predictions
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


def legends(page):
    return {words(chart.find("h3")[0]): words(chart.find("legend")[0]) for chart in page.find("figure")}


def call(session, parent, text):
    return Call("agent", session, parent, [], text=text)


def test_an_empty_run_has_a_report(tmp_path):
    assert "Nothing has been recorded" in report(tmp_path / "new").text


def test_charts_are_drawn_for_what_was_logged(tmp_path):
    rows = [
        {"stage": "warm", "step": 1, "loss": 2.0, "tokens_flat": 300, "tokens_trie": 100},
        {"stage": "warm", "step": 2, "loss": 0.5, "tokens_flat": 100, "tokens_trie": 60},
        {"stage": "rl", "step": 0, "valid/em": 0.25},
        {"stage": "rl", "step": 1, "loss": float("nan"), "kl": None, "action/think": 1.0, "mine": 7},
    ]
    write_rows(tmp_path / "metrics.jsonl", rows)
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"stage": "rl", "st')  # a row still being written
    page = report(tmp_path)
    assert legends(page) == {
        "loss": "loss 0.5",
        "tokens_flat": "tokens_flat 100",
        "tokens_trie": "tokens_trie 60",
        "action": "think 1",
        "mine": "mine 7",
        "valid": "em 0.25",
    }
    assert "The trie saved 60% of tokens" in page.text


def test_a_chart_spans_its_box_and_a_long_curve_is_thinned():
    drawn = plot({"up": [(1, 2.0), (2, 3.0), (5, 6.0)], "dot": [(3, 4.0)]})
    assert (drawn["x"], drawn["y"]) == ([1, 5], [6, 4, 2])
    assert [line["points"] for line in drawn["lines"]] == [
        ["0.0,100.0", "25.0,75.0", "100.0,0.0"],
        ["50.0,50.0"],
    ]
    [line] = plot({"flat": [(step, 0.0) for step in range(10_000)]})["lines"]
    assert len(line["points"]) == 100 and line["points"][0].endswith(",100.0")


def test_a_sweeps_chart_has_each_arms_mean_of_seeds():
    drawn = plot({"a": [(1, 1.0), (1, 2.0)], "b": [(1, 5.0)]})
    assert [(line["label"], line["last"]) for line in drawn["lines"]] == [("a", 1.5), ("b", 5)]


def test_stages_stand_in_the_order_that_they_ran(tmp_path):
    write_rows(tmp_path / "metrics.jsonl", [{"stage": "warm", "step": 1}, {"stage": "second", "step": 3}])
    (tmp_path / "just_begun/episodes").mkdir(parents=True)
    (tmp_path / "config.yaml").write_text("model: tiny\nstages: {warm: {kind: sft}}")
    score_predictions([Task("1", "?", ["a b"])], [{"id": "1", "prediction": "b c d"}], tmp_path / "warm/eval")
    page = report(tmp_path)
    titles = ["Did it help?", "Stage warm", "Stage second", "Stage just_begun"]
    assert list(map(words, page.find("h2"))) == titles
    assert [cell.text[:5] for cell in page.find("td")[:4]] == ["warm", "1", "0.000", "0.500"]


def test_a_share_that_a_step_did_not_log_is_zero(tmp_path):
    rows = [
        {"stage": "rl", "step": 1, "status/ok": 0.25, "status/malformed": 0.75},
        {"stage": "rl", "step": 2, "status/ok": 1.0},
    ]
    write_rows(tmp_path / "metrics.jsonl", rows)
    assert legends(report(tmp_path)) == {"status": "malformed 0 ok 1"}


@pytest.mark.parametrize(
    ("routing", "legend"),
    [
        ({"units": {"args": [[3], [1, 2, 3]], "action": [[], [0, 1]]}}, "args 2 action 1 shared 1"),
        ({"units": {"args": [[0]], "action": [[1]], "why": [[2, 3]]}}, "args 1 action 1 why 2 shared 0"),
        ({"units": None, "weights": {"action": [1.2, 0.8], "args": [0.99, 1.01]}}, "action 0.8 args 1.01"),
    ],
)
def test_capos_partition_is_charted_by_layer(routing, legend, tmp_path):
    write_rows(tmp_path / "metrics.jsonl", [{"stage": "rl", "step": 1}])
    write_json(tmp_path / "rl/routing.json", routing)
    assert list(legends(report(tmp_path)).values()) == [legend]


def test_sub_agents_are_indented(tmp_path):
    calls = [
        call("central", None, "delegate"),
        call("one", 0, "search"),
        call("two", 0, "other report"),
        call("one", 1, "report"),
        call("central", 0, "finish"),
    ]
    write_episodes(tmp_path / "rl/episodes/step-000001.jsonl", [Episode("t", "q", calls=calls)])
    margins = [drawn.attributes["style"].split()[1] for drawn in report(tmp_path).find("call")]
    assert margins == ["0px", "18px", "18px", "18px", "0px"]


def test_tokens_are_coloured_by_route_beside_their_advantage(tmp_path):
    trained = Call("agent", "agent", None, [], trained=True, advantage=-0.75, process_reward=0.5)
    trained.pieces, trained.routes = ["<", "sea", "rch", ">", " x"], [ARGS, ACTION, ACTION, ARGS, ARGS]
    write_episodes(tmp_path / "rl/episodes/step-000001.jsonl", [Episode("t", "q", calls=[trained])])
    (drawn,) = report(tmp_path).find("call")
    spans = [(span.attributes["class"], span.text) for span in drawn.find("pre")[0].find("span")]
    assert spans == [("args", "<"), ("action", "sea"), ("action", "rch"), ("args", ">"), ("args", " x")]
    assert [chip.text for chip in drawn.find("chip")] == ["advantage -0.75", "process reward +0.50"]


def test_whole_groups_with_differing_rewards_come_from_the_first_and_last_file(tmp_path):
    for step in (1, 2, 3):
        episodes = [
            Episode("t", f"step {step} group {group}", group=group, reward=reward)
            for group in range(30)
            for reward in {7: [0, 0.5, 0.5, None], 20: [0, 1, 1, 1]}.get(group, [1, 1, 1, 1])
        ]
        write_episodes(tmp_path / f"rl/episodes/step-{step:06}.jsonl", episodes)
    page = report(tmp_path)
    shown = ["step 1 group 20", "step 1 group 7", "step 3 group 20", "step 3 group 7"]
    assert [question.text for question in page.find("question")] == shown
    assert [len(group.find("episode")) for group in page.find("group")] == [4] * 4


def test_a_huge_group_of_deep_episodes_is_cut_but_keeps_its_extremes(tmp_path):
    calls = [call(str(i), i - 1 if i else None, "deeper") for i in range(100)]
    episodes = [Episode("t", "q", reward=reward, calls=calls) for reward in range(20)]
    write_episodes(tmp_path / "rl/episodes/step-000001.jsonl", episodes)
    page = report(tmp_path)
    assert [chip.text for chip in page.find("reward")[:2]] == ["reward 19", "reward 0"]
    assert len(page.find("call")) == 4 * 40


def test_a_damaged_record_is_named_on_the_page(tmp_path):
    (tmp_path / "rl/episodes").mkdir(parents=True)
    (tmp_path / "rl/episodes/step-000001.jsonl").write_text("not json\n")
    assert "step-000001.jsonl:1 is damaged" in report(tmp_path).text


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
    write_json(run / stage / "routing.json", {"weights": {markup("route"): [1.0]}})

    page = report(run)
    assert not page.find("script")
    assert [text for text in planted if text not in page.text] == []
    assert not any({"src", "href"} & node.attributes.keys() for node in page.walk())
