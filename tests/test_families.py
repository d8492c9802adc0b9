"""Each family of docs/models.md: a tiny random model of its architecture, with its real chat template.

The templates are read from the files of the trl package, which is never imported.
"""

import importlib.util
import re
from pathlib import Path

import pytest
import torch
import transformers
from common import (
    TASK,
    FixedRetriever,
    episode_of,
    make_call,
    make_config,
    make_updater,
    play_script,
    save_random_model,
    stock_logprobs,
    stock_model,
    tokenizer,
    update_gradient,
)

from nanocapo import capo
from nanocapo.actions import tool_call
from nanocapo.records import ACTION, Passage
from nanocapo.rollout import rollout
from nanocapo.runtime import Runtime
from nanocapo.tree import Pack

MARKER = r"<\|[^|<>\s{}]+\|>|<\|\w+>|<\w+\|>|\[/?[A-Z_]{4,}\]|<\w+_of_turn>"
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 8}
HYBRID = {
    "layer_types": ["linear_attention", "linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
}
HYBRID |= {"linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
PER_LAYER = {"vocab_size_per_layer_input": 900, "hidden_size_per_layer_input": 8, "global_head_dim": 8}

# template: architecture, its sizes, the engine, the tool syntax, the CAPO mode
FAMILIES = {
    "smollm2": ("llama", {}, "tree", "Hermes", "units"),
    "llama3_1": ("llama", {}, "tree", "bare JSON", "units"),
    "qwen2_5": ("qwen2", {}, "tree", "Hermes", "units"),
    "qwen3": ("qwen3", {}, "tree", "Hermes", "units"),
    "qwen3_coder": ("qwen3_moe", EXPERTS | {"num_experts": 4}, "tree", "XML", "layers"),
    "qwen3_5_think": ("qwen3_5_text", HYBRID, "hf", "XML", "units"),
    "mistral_medium_3_5": ("mistral", {"sliding_window": None}, "tree", "Mistral", "units"),
    "glm4_7": ("glm4_moe", EXPERTS | {"n_routed_experts": 4}, "tree", "GLM", "layers"),
    "phi4": ("phi3", {}, "tree", "Hermes", "layers"),
    "gemma3": ("gemma3_text", {}, "hf", "Hermes", "units"),
    "gemma4": ("gemma4_text", PER_LAYER, "hf", "Gemma", "units"),
    "olmo3_instruct": ("olmo3", {}, "hf", "Python", "units"),
    "gptoss": ("gpt_oss", {"num_local_experts": 4, "num_experts_per_tok": 2}, "hf", "Harmony", "layers"),
}


def save_family(name, folder):
    trl = importlib.util.find_spec("trl") or pytest.skip("pip install --no-deps trl, for its chat templates")
    words = tokenizer()
    words.chat_template = (Path(trl.origin).parent / "chat_templates" / f"{name}.jinja").read_text()
    words.add_tokens(sorted(set(re.findall(MARKER, words.chat_template))), special_tokens=True)
    words.bos_token = "<|im_start|>"
    architecture, sizes = FAMILIES[name][:2]
    path = save_random_model(folder, architecture, vocab_size=900, max_position_embeddings=16384, **sizes)
    words.save_pretrained(path)
    return path


def as_the_template_writes(path, name, **arguments):
    words, asked = transformers.AutoTokenizer.from_pretrained(path), [{"role": "user", "content": "?"}]
    call = {"id": "123456789", "type": "function", "function": {"name": name, "arguments": arguments}}
    prompt = words.apply_chat_template(asked, tokenize=False, add_generation_prompt=True)
    whole = words.apply_chat_template(
        [*asked, {"role": "assistant", "content": "", "tool_calls": [call]}], tokenize=False
    )
    text = whole.removeprefix(prompt.rstrip().removesuffix("<think>"))
    return text if name in text else tool_call(name, **arguments)  # a template with no tools uses ours


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_calls_tools_matches_transformers_and_takes_a_capo_step(name, tmp_path):
    engine, syntax, mode = FAMILIES[name][2:]
    path = save_family(name, tmp_path)
    config = make_config(model=path, roles={"researcher": "policy"}, budget={"context": 16384})
    config.harness = config.harness.model_copy(update={"actions": ["delegate", "finish"]})
    policy = Runtime(config).policy
    assert (policy.engine, policy.chat.syntax.name) == (engine, syntax)

    replies = [
        as_the_template_writes(path, "delegate", agent="researcher", task="Oz"),
        as_the_template_writes(path, "search", query="Oz"),
        "It is Ozma.",
        as_the_template_writes(path, "finish", answer="Ozma"),
    ]
    episode = play_script(config, replies, retriever=FixedRetriever([Passage("1", "Oz", "Ozma rules.")]))
    assert (episode.status, episode.reward) == ("ok", 1)
    assert "Ozma rules." in policy.chat.decode(episode.calls[2].prompt_ids)
    for call, action in zip(episode.calls, ["delegate", "search", "", "finish"], strict=True):
        on_action = [piece for piece, route in zip(call.pieces, call.routes) if route == ACTION]
        assert action in "".join(on_action) and len(on_action) <= len(action)

    plain = make_config(model=path, harness="direct", budget={"reply": 6})
    sampled = rollout(Runtime(plain), [TASK], "key", samples=2)
    for [call] in (episode.calls for episode in sampled):
        assert call.logprobs == pytest.approx(stock_logprobs(stock_model(path), call).tolist(), abs=1e-3)
        call.advantage = 1.0
    assert update_gradient(plain, sampled)[1]["sampler_gap"] < 1e-3

    episode.calls = episode.calls[:1]
    episode.calls[0].prompt_ids = episode.calls[0].prompt_ids[-20:]
    episode.calls[0].advantage = 1.0
    routed = make_config(model=path, capo={"mode": mode, "probe_min_episodes": 1})
    gradient, metrics = update_gradient(
        routed, [episode], capo.probe(policy.model, engine, [episode], routed)
    )
    assert metrics["grad_norm_action"] > 0 and all(torch.isfinite(part).all() for part in gradient.values())


# Cohere scales its logits by 1 / 16, and Llama 4 does not name its decoder.
@pytest.mark.parametrize("name", [*FAMILIES, "cohere", "llama4_text"])
def test_a_familys_critic_reads_the_last_hidden_state_and_learns(name, tmp_path):
    path = save_family(name, tmp_path) if name in FAMILIES else save_random_model(tmp_path, name)
    updater = make_updater(make_config(model=path, critic={"lr": 0.01}))
    critic = updater.critic.model
    ids = torch.tensor([[5, 6]])
    pack = Pack()
    pack.add(0, make_call([5, 6], [7]))
    [head] = [module for module in critic.children() if isinstance(module, torch.nn.Linear)]
    seen = []
    head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))

    values = critic(**pack.inputs(ids.device, updater.critic.engine)).logits
    assert values.tolist() == [[[0.0], [0.0]]]
    assert torch.allclose(seen[0], stock_model(path).model(ids).last_hidden_state, atol=1e-4)

    episodes = [episode_of(make_call([5, 6], [7]), reward=1.0)]
    first, second = (updater.update(episodes, step)["value_loss"] for step in (1, 2))
    assert first == pytest.approx(0.5) and second < 0.4  # (V - 1)^2 / 2
