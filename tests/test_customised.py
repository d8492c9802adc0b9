"""What a user does to a model acts through the faster forwards as it does in the stock model."""

import contextlib
import gc
import weakref

import pytest
import torch
from common import make_call, make_config, save_random_model, stock_logprobs, stock_model
from torch import nn

from nanocapo.chat import ReplyText
from nanocapo.engine import _decoding
from nanocapo.learner import Learner
from nanocapo.runtime import LocalModel
from nanocapo.sampler import Request
from nanocapo.tree import pack_calls, token_logprobs

pytestmark = pytest.mark.usefixtures("small_models_too")


@pytest.fixture(scope="module", params=["llama", "qwen3"])  # as one kernel a layer, and module by module
def path(request, tmp_path_factory):
    return save_random_model(tmp_path_factory.mktemp("model"), request.param, sliding_window=None)


def sample(model, prompts=([7, 8, 9], [7, 8, 10], [7, 11])):
    requests = [Request(prompt, ReplyText(model.chat), 4) for prompt in prompts]
    model.generate(requests)
    return requests


def assert_as_stock(requests, stock):
    for request in requests:
        expected = stock_logprobs(stock, make_call(request.prompt, request.reply.ids))
        assert request.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


def hook(module):
    return module.register_forward_hook(lambda module, inputs, output: -output)


def global_hook(module):
    def negate(called, inputs, output):
        return -output if called is module else None

    return nn.modules.module.register_module_forward_hook(negate)


def subclass(module):
    class Own(type(module)):
        def forward(self, *arguments):
            return -super().forward(*arguments)

    module.__class__ = Own


def own_forward(module):
    module.forward = lambda x: -type(module).forward(module, x)


def scale_embeddings(decoder):
    def embed(module, arguments, named):
        return arguments, named | {
            "input_ids": None,
            "inputs_embeds": 2 * module.embed_tokens(named["input_ids"]),
        }

    return decoder.register_forward_pre_hook(embed, with_kwargs=True)


def cut_vocabulary(head):
    return head.register_forward_hook(lambda module, inputs, logits: logits[..., :100])


EDITS = [
    (hook, "model.layers.1"),
    (hook, "model.layers.1.mlp"),
    (hook, "model.layers.1.mlp.up_proj"),
    (hook, "model.layers.1.mlp.act_fn"),
    (hook, "model.layers.1.self_attn.v_proj"),
    (global_hook, "model.layers.1.mlp.gate_proj"),
    (subclass, "model.layers.1.mlp"),
    (subclass, "model.norm"),
    (own_forward, "model.layers.1.input_layernorm"),
    (own_forward, "model.layers.1.mlp.down_proj"),
    (own_forward, "lm_head"),
    (scale_embeddings, "model"),
    (cut_vocabulary, "lm_head"),
]


@pytest.mark.parametrize(("edit", "name"), EDITS)
def test_an_edit_acts_on_sampling_even_after_the_prompts_were_cached(path, edit, name):
    model, stock = LocalModel(path, make_config(precision="fp32")), stock_model(path)
    before = sample(model)
    with contextlib.ExitStack() as hooks:
        for each in (model.model, stock):
            hooks.enter_context(edit(each.get_submodule(name)) or contextlib.nullcontext())
        after = sample(model)
        assert_as_stock(after, stock)
    assert after[0].logprobs != pytest.approx(before[0].logprobs, abs=1e-3)
    assert_as_stock(sample(model), stock)  # with the hooks removed


def test_a_layers_own_scale_and_a_shortened_model(path):
    model, stock = LocalModel(path, make_config(precision="fp32")), stock_model(path)
    for each in (model.model, stock):
        each.model.layers[1].self_attn.scaling *= 2
        each.config.num_hidden_layers = 2
    assert_as_stock(sample(model), stock)


def test_a_module_that_is_taken_out(path):
    model, stock = LocalModel(path, make_config(precision="fp32")), stock_model(path)
    for each in (model.model, stock):
        each.model.layers[1].mlp = nn.Identity()
    assert_as_stock(sample(model), stock)


def test_a_hook_on_the_activation_acts_on_training(path):
    config = make_config(model=path, precision="fp32")
    model, stock = Learner(config, "tree").model, stock_model(path)
    for each in (model, stock):
        hook(each.model.layers[1].mlp.act_fn)
    call = make_call([7, 9], [8, 9, 10])
    [pack] = pack_calls([call], config.memory)
    logprobs, _ = token_logprobs(model, pack, "tree")
    torch.testing.assert_close(logprobs, stock_logprobs(stock, call), atol=1e-4, rtol=0)


def test_sampling_is_right_after_an_interrupted_step(path, monkeypatch):
    def interrupt(step):
        raise KeyboardInterrupt

    model = LocalModel(path, make_config(precision="fp32"))
    [whole] = sample(model, [[7, 8, 9]])
    model.clear()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(_decoding.Step, "advance", interrupt)
        sample(model, [[7, 8, 9]])
    assert len(model.sampler.trie) == 0
    assert_as_stock(sample(model, [whole.prompt + whole.reply.ids]), stock_model(path))


def test_a_dropped_model_frees_its_tokenizer(path):
    model = LocalModel(path, make_config(precision="fp32"))
    sample(model)
    tokenizer = weakref.ref(model.chat.tokenizer)
    del model
    gc.collect()
    assert tokenizer() is None
