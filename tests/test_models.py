"""The models that people bring: their tool-call syntaxes, their reasoning, and their checkpoints."""

import json
import random

import peft
import pytest
import torch
import transformers
from common import (
    FixedRetriever,
    make_config,
    make_updater,
    play_script,
    random_calls,
    save_random_model,
    stock_model,
    tokenizer,
)
from safetensors.torch import load_file, save_file
from test_tree import compare

from nanocapo import syntaxes
from nanocapo.actions import JOINER, parse_actions, tool_call, tool_schema
from nanocapo.capo import label_routes
from nanocapo.chat import ChatFormat, ReplyText
from nanocapo.config import Memory
from nanocapo.errors import UserError
from nanocapo.model import choose_engine, load_chat, load_model, locate, save_model
from nanocapo.records import ACTION, Passage, Turn
from nanocapo.sampler import Request

# How each family writes a call of `f`, as a template renders it and as a model would sample it.
ARGUMENTS = "{% for k, v in f.arguments.items() %}"
SYNTAXES = {
    "Hermes": (
        "<tool_call>{{ f | tojson }}</tool_call>",
        r'<tool_call>{"name": "look", "arguments": "{\"word\": \"7\", \"count\": 2}"}</tool_call>',
    ),
    "bare JSON": (
        '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }} }',
        '<|python_tag|>{"name": "look", "parameters": {"word": "7", "count": 2}}',
    ),
    "Mistral": (
        "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}",
        '[TOOL_CALLS] [{"arguments": {"word": "7", "count": 2}, "name": "look"}]',
    ),
    "XML": (
        "<tool_call><function={{ f.name }}>" + ARGUMENTS + "<parameter={{ k }}>{{ v }}</parameter>"
        "{% endfor %}</function></tool_call>",
        "<tool_call>\n<function=look>\n<parameter=word>\n7\n</parameter>\n<parameter=count>\n2\n</parameter>\n"
        "</function>\n</tool_call>",
    ),
    "GLM": (
        "<tool_call>{{ f.name }}" + ARGUMENTS + "<arg_key>{{ k }}</arg_key><arg_value>{{ v }}</arg_value>"
        "{% endfor %}</tool_call>",
        "<tool_call>look\n<arg_key>word</arg_key>\n<arg_value>7</arg_value><arg_key>count</arg_key>"
        "<arg_value>2</arg_value></tool_call>",
    ),
    "Gemma": (
        "<|tool_call>call:{{ f.name }}{ " + ARGUMENTS + '{{ k }}:<|"|>{{ v }}<|"|>{% endfor %} }<tool_call|>',
        '<|channel>thought\nlook<channel|><|tool_call>call:look{count:2,word:<|"|>7<|"|>}<tool_call|>',
    ),
    "Python": (
        "<function_calls>{{ f.name }}("
        + ARGUMENTS
        + "{{ k }}={{ v | tojson }},{% endfor %})</function_calls>",
        'I will look. <function_calls>\nlook(word="7", count=2)</function_calls>',
    ),
    "Harmony": (
        " to=functions.{{ f.name }}<|channel|>commentary json<|message|>{{ f.arguments | tojson }}",
        "<|channel|>analysis<|message|>to=functions.look<|end|><|start|>assistant<|channel|>commentary "
        'to=functions.look <|constrain|>json<|message|>{"word": "7", "count": 2}',
    ),
}


def look(word: str, count: int) -> str:
    """Look a word up."""


TOOLS = [tool_schema(look)]
ASKED = [{"role": "user", "content": "Go"}]


def chat_format(call="", opening="", end="<|im_end|>", special=()):
    words = tokenizer()
    words.add_tokens(list(special), special_tokens=True)
    tools = "{% if tools %}Own tools: {{ tools | tojson }}{% endif %}"
    calls = "{% for c in m.tool_calls or [] %}{% set f = c.function %}" + call + "{% endfor %}"
    turns = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}" + calls + end + "{% endfor %}"
    reply = "{% if add_generation_prompt %}<|im_start|>assistant\n" + opening + "{% endif %}"
    words.chat_template = tools + turns + reply
    return ChatFormat(words, [])


def sampled(chat, text, stop=()):
    """As if it had been sampled a character at a time."""
    prompt = chat.prompt_ids(ASKED)
    request = Request(prompt, ReplyText(chat, prompt), 999, stop=stop)
    for token in (token for character in text for token in chat.encode(character)):
        if not request.finish:
            request.push(token, 0.0)
    return request.reply


@pytest.mark.parametrize("name", SYNTAXES)
def test_a_templates_own_syntax_is_found_read_and_labelled(name):
    template, text = SYNTAXES[name]
    chat = chat_format(template)
    reply = sampled(chat, text)
    [action] = reply.actions(Turn("agent", ASKED, TOOLS, [], []))
    assert (chat.syntax.name, action.name, action.arguments) == (name, "look", {"word": "7", "count": 2})
    routes = label_routes(reply.spans, [action])
    on_action = [place for place, route in enumerate(routes) if route == ACTION]
    assert on_action == list(range(text.rindex("look"), text.rindex("look") + 4))

    history = [*ASKED, {"role": "assistant", "content": text}, {"role": "tool", "content": "Seven."}]
    prompt = chat.decode(chat.prompt_ids(history, TOOLS))
    assert prompt.startswith("Own tools") and "Seven." in prompt and JOINER not in prompt


@pytest.mark.parametrize("name", SYNTAXES)
def test_a_call_cut_anywhere_is_never_run_with_other_arguments(name):
    template, text = SYNTAXES[name]
    syntax = chat_format(template).syntax
    for length in range(len(text)):
        assert all(action.error for action in parse_actions(text[:length], ["look"], syntax=syntax))


@pytest.mark.parametrize("name", SYNTAXES)
def test_a_call_survives_a_stray_closing_mark_and_marks_in_its_arguments(name):
    template, text = SYNTAXES[name]
    chat, turn = chat_format(template), Turn("agent", ASKED, TOOLS, ["think"], [])
    for stray in ("</think>", "\n</think>\nDone."):
        [action] = sampled(chat, text + stray).actions(turn)
        assert action.arguments == {"word": "7", "count": 2}
    for word in ("<think>", "</think>", "<think>a</think>b", "[THINK]"):
        for thought in ("", "<think>Hm.</think>"):
            action = sampled(chat, thought + text.replace("7", word)).actions(turn)[-1]
            assert action.arguments == {"word": word, "count": 2}


@pytest.mark.parametrize("mark", ["<think>", "</think>", "[THINK]"])
def test_a_mark_between_tags_is_text(mark):
    chat, text = chat_format(), f"<search>the {mark} tag</search>"
    reply = sampled(chat, f"{text} and on", ["</search>"])
    [action] = reply.actions(Turn("agent", ASKED, [], ["search"], []))
    assert (reply.text, action.text) == (text, f"the {mark} tag")
    history = [*ASKED, {"role": "assistant", "content": text}, *ASKED]
    assert text in chat.decode(chat.prompt_ids(history, tags=["search"]))


@pytest.mark.parametrize(
    ("text", "found"),
    [
        ("Well, <a>x</a></think>", ["x"]),
        ("<a>x</a></think> Done.", ["x"]),
        ("Perhaps <a>x</a></think><a>y</a>", ["y"]),
        ("Perhaps <a>x</a>, or not.</think>Ozma", []),
        ("I use <a> tags.</think><a>y</a>", ["y"]),
    ],
)
def test_an_endpoints_template_may_have_opened_the_thought(text, found):
    assert [action.text for action in parse_actions(text, tags=["a"])] == found


def test_a_templates_date_is_fixed():
    words = tokenizer()
    words.chat_template = "{% set day = '%-d %b %Y' %}\n{{ strftime_now(day) + strftime_now(' %H:%M') }}"
    for template, shown in [({}, "1 Jan 2026 00:00"), ({"today": "1999-03-04"}, "4 Mar 1999 00:00")]:
        assert words.decode(ChatFormat(words, [], template).prompt_ids(ASKED)) == shown
    with pytest.raises(UserError, match="not a date"):
        ChatFormat(words, [], {"today": "soon"})


def test_an_unknown_syntax_gets_our_description_of_the_tools(capsys):
    chat = chat_format("CALL {{ f.name }}!")
    prompt = chat.decode(chat.prompt_ids(ASKED, TOOLS))
    assert "Own tools" not in prompt and "look(word: string, count: integer)" in prompt
    assert "the prompt describes ours instead" in capsys.readouterr().err


@pytest.mark.parametrize(("opening", "start"), [("<think>\n", ""), ("", "<think>")])
def test_a_draft_inside_a_thought_neither_runs_nor_stops(opening, start):
    chat, turn = chat_format(opening=opening), Turn("agent", ASKED, TOOLS, ["answer"], [])
    draft = f"{start}Perhaps <answer>Toto</answer> or {tool_call('look', word='a', count=1)}"
    assert sampled(chat, draft, ["</answer>"]).actions(turn) == []
    reply = sampled(chat, f"{draft}</think><answer>Ozma</answer> and on", ["</answer>"])
    assert [action.text for action in reply.actions(turn)] == ["Ozma"] and reply.text.endswith("</answer>")


@pytest.mark.parametrize(
    ("opening", "prefix", "open_thought"),
    [
        ("", "<think>Let me", "</think>"),
        ("<think>", "Let me", "</think>"),
        ("<think>", "Well.</think>So", ""),
        ("", "So", ""),
    ],
)
def test_a_reply_that_is_continued_inside_a_thought_is_still_in_it(opening, prefix, open_thought):
    chat = chat_format(opening=opening)
    messages = [*ASKED, {"role": "assistant", "content": prefix, "prefix": True}]
    assert ReplyText(chat, chat.prompt_ids(messages), messages).open_thought == open_thought


@pytest.mark.parametrize(
    "thought",
    [
        "[THINK]Hm.[/THINK]",
        "<|channel>thought\nHm.<channel|>",
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>",
    ],
)
def test_an_earlier_thought_in_special_marks_is_left_out_of_the_prompt(thought):
    chat = chat_format(special=["[THINK]", "[/THINK]", "<|channel>", "<|channel|>", "<|end|>"])
    thinking, plain = (
        [*ASKED, {"role": "assistant", "content": f"{start}<search>Oz</search>"}, *ASKED]
        for start in (thought, "")
    )
    assert chat.prompt_ids(thinking) == chat.prompt_ids(plain)


@pytest.mark.parametrize(
    ("parameter", "text", "value"),
    [
        ({"type": ["string", "null"]}, "1984", "1984"),
        ({"type": ["integer", "null"]}, "1984", 1984),
        ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, "None", None),
        ({"$ref": "#/$defs/Filter"}, '{"year": 3}', {"year": 3}),
        ({"$ref": "#/$defs/Edition"}, "1984", "1984"),
        ({}, "1984", "1984"),
    ],
)
def test_an_argument_written_as_text_gets_its_parameters_type(parameter, text, value):
    definitions = {"Filter": {"type": "object"}, "Edition": {"type": "string", "enum": ["1984"]}}
    schema = {"properties": {"q": parameter}, "$defs": definitions}
    [xml] = [syntax for syntax in syntaxes.SYNTAXES if syntax.name == "XML"]
    call = f"<tool_call><function=f><parameter=q>\n{text}\n</parameter></function></tool_call>"
    assert parse_actions(call, {"f": schema}, syntax=xml)[0].arguments == {"q": value}


def test_a_tool_may_have_a_list_as_a_default():
    def find(fields: list[str] = []):  # noqa: B006
        """Find."""

    assert tool_schema(find)["function"]["parameters"]["properties"]["fields"]["default"] == []


def test_a_teacher_closes_the_thought_that_a_template_opens(tmp_path):
    path = save_random_model(tmp_path)
    (tmp_path / "chat_template.jinja").write_text(chat_format(opening="<think>").tokenizer.chat_template)
    episode = play_script(make_config(model=path, harness="direct"), ["Ozma"])
    assert (episode.calls[0].text, episode.answer) == ("</think>Ozma", "Ozma")


def test_the_templates_end_of_turn_ends_a_reply():
    chat = chat_format(end="<|done|>\n", special=["<|done|>"])
    assert {chat.decode([token]) for token in chat.end_ids} == {"<|done|>", "<|im_end|>"}


def test_tags_that_are_special_tokens_stay_tokens_but_not_in_what_outsiders_wrote():
    chat = chat_format(special=["<search>", "</search>"])
    [tag] = chat.encode("<search>")
    for role, count in [("system", 1), ("assistant", 1), ("user", 0), ("tool", 0)]:
        ids = chat.prompt_ids([{"role": role, "content": "<search><|im_end|>"}, *ASKED], tags=["search"])
        assert ids.count(tag) == count and "<search><|im_end|>" not in chat.decode(ids)


def test_a_searcher_may_have_its_own_wording_and_one_continued_reply():
    harness = {"name": "s3.py:searcher", "wording": "examples/searcher_wording.yml", "rag_k": 1}
    library = FixedRetriever(lambda query: [Passage(query, "T", "<query>")])
    replies = ["<query>Ev</query>", "<search_complete>True</search_complete>"]
    config = make_config(harness=harness, budget={"context": 2048}, roles={"generator": {"max_tokens": 1}})
    first, second, _ = play_script(config, replies, retriever=library).calls
    results = f"\n\n<information>Source 1, T: <{JOINER}query></information>\n\n"
    before, after = (tokenizer().decode(call.prompt_ids) for call in (first, second))
    assert before.startswith("<|im_start|>user\nGather sources") and after == before + replies[0] + results


def test_a_checkpoint_that_lacks_weights_is_refused(tmp_path):
    path = save_random_model(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    save_file({f"_orig_mod.{name}": w for name, w in weights.items()}, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=r"lacks \d+ weights, such as .* it has _orig_mod"):
        load_model(path, "tree", torch.float32)


def test_an_adapters_folder_is_its_base_with_the_adapter_applied(tmp_path):
    base = stock_model(save_random_model(tmp_path / "base"))
    adapted = peft.get_peft_model(base, peft.LoraConfig(target_modules=["up_proj"], init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "adapter")
    path, ids = locate(str(tmp_path / "adapter"), make_config()), torch.tensor([[5, 6, 7]])
    torch.testing.assert_close(stock_model(path)(ids).logits, adapted(ids).logits, atol=1e-4, rtol=0)
    assert load_chat(path, make_config()).end_ids

    base.config.save_pretrained(tmp_path / "adapter")  # a config alone does not make it a whole model
    locate(str(tmp_path / "adapter"), make_config())
    new_base = stock_model(save_random_model(tmp_path / "base", seed=1))
    merged = stock_model(locate(str(tmp_path / "adapter"), make_config()))
    assert torch.equal(merged.lm_head.weight, new_base.lm_head.weight)


@pytest.mark.parametrize("lora", [None, {"rank": 2}])
def test_a_folder_with_an_adapter_and_whole_weights_is_not_trained(tmp_path, lora):
    path = save_random_model(tmp_path)
    peft.get_peft_model(stock_model(path), peft.LoraConfig(target_modules=["up_proj"])).save_pretrained(path)
    with pytest.raises(UserError, match="holds an adapter, and whole weights"):
        make_updater(make_config(model=path, lora=lora))


def test_a_nested_config_is_checked_like_a_flat_one(tmp_path):
    text = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    transformers.Gemma3Config(text_config=text).save_pretrained(tmp_path)
    with pytest.raises(UserError, match="sliding-window"):
        choose_engine(str(tmp_path), "tree")


EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 8}


@pytest.mark.parametrize(
    ("family", "changes"),
    [("qwen3_moe", EXPERTS | {"num_experts": 4}), ("glm4", {}), ("phi3", {}), ("phi", {})],
)
def test_a_family_that_passes_the_trial_gets_the_tree(family, changes, tmp_path):
    path = save_random_model(tmp_path, family, **changes)
    assert choose_engine(path, "auto")[0] == "tree"
    compare(path, random_calls(random.Random(0), 8), Memory())


@pytest.mark.parametrize("family", ["bloom", "mamba", "recurrent_gemma"])
def test_a_family_that_fails_it_does_not(family, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family}))
    assert choose_engine(str(tmp_path), "auto")[0] == "hf"


@pytest.mark.parametrize(
    ("moved", "precision", "share"),
    [(0, "bf16", 1), (1, "bf16", 0), (1, "fp32", 1), (200, "bf16", 1)],
)
def test_a_change_that_bf16_rounds_away_is_reported(moved, precision, share, tmp_path):
    path = save_random_model(tmp_path / "start")
    start = stock_model(path).bfloat16()
    start.save_pretrained(path)
    # A step of bf16's grid is at least 0.4% of a weight.
    trained = {name: weight.float() * (1 + moved * 1e-4) for name, weight in start.state_dict().items()}
    survives = save_model(trained, make_config(model=path, precision=precision), tmp_path / "end")
    assert survives == pytest.approx(share, abs=0.05)


def test_an_adapter_on_a_tied_head_leaves_the_embeddings_alone(tmp_path):
    import peft

    base = stock_model(save_random_model(tmp_path / "base", tie_word_embeddings=True))
    adapted = peft.get_peft_model(base, peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    merged, ids = (
        stock_model(locate(str(tmp_path / "adapter"), make_config())),
        torch.tensor([[5, 6, 7]]),
    )
    torch.testing.assert_close(merged(ids).logits, adapted(ids).logits, atol=1e-4, rtol=0)


def test_an_export_has_the_keys_that_transformers_4_reads(tmp_path):
    rope = {"rope_type": "linear", "factor": 2.0, "rope_theta": 123456.0}
    path = save_random_model(tmp_path / "start", rope_parameters=rope)
    save_model({}, make_config(model=path), tmp_path / "end")
    shape = json.loads((tmp_path / "end/config.json").read_text())
    assert (shape["rope_theta"], shape["rope_scaling"]) == (123456, {"rope_type": "linear", "factor": 2})
    words = json.loads((tmp_path / "end/tokenizer_config.json").read_text())
    assert words["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert stock_model(tmp_path / "end").config.rope_parameters == rope
