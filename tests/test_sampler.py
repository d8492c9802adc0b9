"""Both samplers against `model.generate` and the trainer, and the turning of chats into ids and back."""

import json
import random
from collections import Counter

import pytest
import torch
from common import (
    FAMILIES,
    TASK,
    make_call,
    make_config,
    save_random_model,
    stock_logprobs,
    stock_model,
    tokenizer,
    update_gradient,
)

from nanocapo import attention, cpu, sampler
from nanocapo import model as loading
from nanocapo.chat import ChatFormat, ReplyText
from nanocapo.rollout import rollout
from nanocapo.runtime import LocalModel, Runtime
from nanocapo.sampler import Request, draw
from nanocapo.tree import Trie

ENGINES = ["tree", "hf"]


@pytest.fixture(scope="module")
def chat():
    return loading.load_chat(loading.locate("tiny", make_config()), make_config())


def ask(model, prompts, max_tokens=8, temperature=0.0):
    requests = [
        Request(prompt, ReplyText(model.chat), max_tokens, temperature, rng=random.Random(i))
        for i, prompt in enumerate(prompts)
    ]
    model.generate(requests)
    return requests


@pytest.mark.parametrize(("engine", "pool"), [("tree", 4096), ("tree", 90), ("hf", 4096)])
@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_sampling_equals_generate_across_turns(family, engine, pool, tmp_path, monkeypatch):
    path, rng, evictions, keep = save_random_model(tmp_path, family), random.Random(0), [], Trie.keep
    monkeypatch.setattr(Trie, "keep", lambda *arguments: evictions.append(keep(*arguments)))
    config = make_config(engine=engine, memory={"pool_tokens": pool}, budget={"context": 80})
    ours, stock = LocalModel(path, config), stock_model(path)
    prompts = [[7] * 10 + rng.choices(range(5, 300), k=rng.randint(0, 9)) for _ in range(5)]
    prompts += [prompts[0], prompts[1][:4]]
    for _ in range(3):
        replies = [request.reply.ids for request in ask(ours, prompts)]
        for prompt, reply in zip(prompts, replies):
            expected = stock.generate(torch.tensor([prompt]), max_new_tokens=8, do_sample=False)
            assert reply == expected[0, len(prompt) :].tolist()
        prompts = [p + r + rng.choices(range(5, 300), k=rng.randint(0, 6)) for p, r in zip(prompts, replies)]
    assert bool(evictions) == (pool == 90)


@pytest.mark.parametrize("family", FAMILIES)
def test_bf16_sampling_follows_new_weights_and_leaves_the_model_trainable(family, tmp_path, monkeypatch):
    monkeypatch.setattr(cpu, "SMALLEST_PACKED", 0)
    paths = [save_random_model(tmp_path / str(seed), family, seed, attention_bias=True) for seed in (0, 1)]
    ours = LocalModel(paths[0], make_config(precision="bf16"))
    for path in paths:
        stock = stock_model(path)
        for name, parameter in stock.named_parameters():
            if name.endswith("bias"):
                torch.nn.init.normal_(parameter, std=0.5)
        ours.model.load_state_dict(stock.state_dict())
        ours.clear()
        for request in ask(ours, [[7, 8, 9], [7, 8, 10, 11]], temperature=1.0):
            expected = stock_logprobs(stock, make_call(request.prompt, request.reply.ids))
            assert request.logprobs == pytest.approx(expected.tolist(), abs=0.15)
    head = ours.model.lm_head.requires_grad_()  # CAPO's `layers` probe takes gradients through this model
    head(torch.ones(32, dtype=torch.bfloat16)).sum().backward()
    assert (head.weight.grad == 1).all()


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("engine", ENGINES)
def test_an_edit_to_draw_acts_on_every_token(engine, precision, tmp_path, monkeypatch):
    def only_even(logits, requests):
        draw(logits.masked_fill(torch.arange(logits.shape[1]) % 2 == 1, -torch.inf), requests)

    monkeypatch.setattr(sampler, "draw", only_even)
    path = save_random_model(tmp_path, hidden_size=256, intermediate_size=256)  # wide enough to be packed
    requests = ask(LocalModel(path, make_config(engine=engine, precision=precision)), [[5], [6]], 20, 1.0)
    assert {token % 2 for request in requests for token in request.reply.ids} == {0}


def test_an_edit_to_attention_or_a_hook_acts_in_prefill_and_decoding(tmp_path, monkeypatch):
    path = save_random_model(tmp_path, hidden_size=256, intermediate_size=256)
    ours, stock = LocalModel(path, make_config()), stock_model(path)
    for name in ("attend_run", "attend_padded"):
        real = getattr(attention, name)
        monkeypatch.setattr(attention, name, lambda *args, real=real: real(*args) / 2)
    for layer in stock.model.layers:
        layer.self_attn.o_proj.weight.data /= 2
    for model in (ours.model, stock):
        model.model.layers[0].mlp.up_proj.register_forward_hook(lambda _, __, output: -output)
    [request] = ask(ours, [[5, 6, 7]], temperature=1.0)
    expected = stock_logprobs(stock, make_call(request.prompt, request.reply.ids))
    assert request.logprobs == pytest.approx(expected.tolist(), abs=1e-3)


def test_tokens_are_drawn_from_the_softmax_at_the_temperature(chat):
    requests = [Request([], ReplyText(chat), 1, 0.5, rng=random.Random(i)) for i in range(4000)]
    logits = torch.tensor([0, 0, 1, 2, 3, 0]).log().expand(4000, -1)  # at T = 1/2: 1, 4 and 9 in 14
    draw(logits, requests)
    counts = Counter(request.reply.ids[0] for request in requests)
    assert {token: count / 4000 for token, count in counts.items()} == pytest.approx(
        {2: 1 / 14, 3: 4 / 14, 4: 9 / 14}, abs=0.025
    )


def test_a_character_may_span_tokens(chat):
    reply = ReplyText(chat)
    for token in [*chat.encode("aé中"), chat.end_of_turn]:
        reply.push(token)
    assert reply.text == "aé中"
    assert reply.spans == [(0, 1), (1, 2), (1, 2), (2, 3), (2, 3), (2, 3), (3, 3)]


def test_a_template_that_writes_bos_gets_one():
    words = tokenizer()
    words.bos_token, words.add_bos_token = "<|im_start|>", True
    words.chat_template = "{{ bos_token }}{% for m in messages %}{{ m.content }}{% endfor %}"
    assert words.encode("Hi")[0] == words.bos_token_id
    assert (
        ChatFormat(words, []).prompt_ids([{"role": "user", "content": "Hi"}]).count(words.bos_token_id) == 1
    )


def test_a_stop_string_ends_this_reply_and_keeps_its_last_token(chat):
    def kept(pieces, stop):
        request = Request(chat.encode(f"say {stop}"), ReplyText(chat), 50, stop=[stop])
        for token in (token for piece in pieces for token in chat.encode(piece)):
            if not request.finish:
                request.push(token, 0.0)
        return request.reply.text, request.finish

    assert kept("abENDcd", "END") == ("abEND", "stop")  # split over tokens, and also in the prompt
    assert len(chat.encode("</answer>")) == 1
    assert kept(["x", "</answer>", "y"], "x</ans") == ("x</answer>", "stop")
    assert kept("abc", "END") == ("abc", "")


@pytest.mark.parametrize("engine", ENGINES)
def test_each_eos_ends_a_reply_and_is_kept(engine, tmp_path):
    path, prompts = save_random_model(tmp_path), [[5, 6, 7], [9, 10]]
    free = [request.reply.ids for request in ask(LocalModel(path, make_config()), prompts)]
    ends = [free[0][2], free[1][1]]
    (tmp_path / "generation_config.json").write_text(
        json.dumps({"eos_token_id": ends, "pad_token_id": ends[0]})
    )
    requests = ask(LocalModel(path, make_config(engine=engine)), prompts)
    assert [(r.reply.ids, r.finish) for r in requests] == [(free[0][:3], "eos"), (free[1][:2], "eos")]


@pytest.mark.parametrize("engine", ENGINES)
def test_the_models_own_sampling_settings_are_ignored(engine, tmp_path):
    path, prompts = save_random_model(tmp_path), [list(range(2, 400))] * 4
    plain = [request.reply.ids for request in ask(LocalModel(path, make_config()), prompts, temperature=1)]
    settings = {"do_sample": True, "top_k": 1, "repetition_penalty": 50.0, "temperature": 0.01}
    (tmp_path / "generation_config.json").write_text(json.dumps(settings))
    requests = ask(LocalModel(path, make_config(engine=engine)), prompts, temperature=1)
    assert [request.reply.ids for request in requests] == plain and len(set(map(tuple, plain))) == 4


@pytest.mark.parametrize("engine", ENGINES)
def test_sampler_and_trainer_agree(engine, tmp_path):
    async def three_turns(question, env):
        messages = []
        for _ in range(3):
            messages.append({"role": "user", "content": question})
            messages.append({"role": "assistant", "content": (await env.chat(messages, max_tokens=9)).text})

    path = save_random_model(tmp_path, attention_dropout=0.5)
    config = make_config(model=path, engine=engine, sampling={"temperature": 0.7})
    runtime = Runtime(config)
    runtime.harness = three_turns
    episodes, stock = rollout(runtime, [TASK], "key", samples=3), stock_model(path)
    for call in (call for episode in episodes for call in episode.calls):
        assert call.logprobs == pytest.approx(stock_logprobs(stock, call, 0.7).tolist(), abs=1e-4)
        call.advantage = 1.0
    assert update_gradient(config, episodes)[1]["sampler_gap"] < 1e-4


@pytest.mark.parametrize("engine", ENGINES)
def test_ids_beyond_the_tokenizer_crash_nothing(engine, tmp_path):
    path = save_random_model(tmp_path, vocab_size=3000)
    [request] = ask(LocalModel(path, make_config(engine=engine)), [[5, 6]], max_tokens=40, temperature=1)
    assert max(request.reply.ids) >= len(tokenizer()) and len(request.reply.pieces()) == 40
    expected = stock_logprobs(stock_model(path), make_call([5, 6], request.reply.ids))
    assert request.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("other_prompt", [58, 80])  # with the first, only its padded row passes the switch
def test_a_long_neighbour_does_not_rescale_a_replys_positions(other_prompt, tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [9.0] * 4}
    lengths = {"original_max_position_embeddings": 64, "max_position_embeddings": 2048}
    path = save_random_model(tmp_path, "phi3", rope_parameters=rope, **lengths)
    model = LocalModel(path, make_config())
    model.chat.end_ids = set()
    short = Request(list(range(10, 30)), ReplyText(model.chat), max_tokens=30, temperature=1.0)
    long = Request([7] * other_prompt, ReplyText(model.chat), max_tokens=6, temperature=1.0)
    model.generate([short, long])
    expected = stock_logprobs(stock_model(path), make_call(short.prompt, short.reply.ids))
    torch.testing.assert_close(torch.tensor(short.logprobs), expected, atol=1e-4, rtol=0)
