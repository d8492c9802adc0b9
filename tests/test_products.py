"""Training's fp32 products through oneDNN, tried on any CPU that has the library."""

import pytest
import torch
from common import make_call, make_config, save_random_model, stock_logprobs, stock_model
from torch import nn
from torch.profiler import profile

from nanocapo.engine import _native, _products
from nanocapo.learner import Learner
from nanocapo.tree import pack_calls, token_logprobs

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN")
needs_kernels = pytest.mark.skipif(not _native._compiler(), reason="a model gets them with the CPU kernels")


@pytest.fixture(autouse=True)
def as_on_amd(monkeypatch, small_models_too):
    monkeypatch.setattr(_products, "_onednn_is_faster", lambda: True)


@pytest.mark.parametrize("rows", [(1, 7), (2, 3), (5,)])
@pytest.mark.parametrize("frozen", [False, True])
def test_a_layer_gives_the_output_and_gradients_of_float64_without_mkl(rows, frozen):
    layer = nn.Linear(10, 6).requires_grad_(not frozen)
    x = torch.randn(*rows, 20)[..., ::2].requires_grad_()  # neither it nor y's gradient is contiguous
    y_grad = torch.randn(*rows, 12)[..., 6:]
    inputs = [x] if frozen else [x, layer.weight, layer.bias]
    [forward] = _products.linear_forwards(layer).values()
    with profile() as trace:
        y = forward(x)
        gradients = torch.autograd.grad(y, inputs, y_grad)

    expected = x.double() @ layer.weight.double().T + layer.bias.double()
    torch.testing.assert_close(y, expected.float())
    torch.testing.assert_close(gradients, torch.autograd.grad(expected, inputs, y_grad.double()))
    operators = {event.name for event in trace.events()}
    assert "aten::mm" not in operators
    assert ("aten::mkldnn_linear_backward_weights" in operators) != frozen


@needs_kernels
@pytest.mark.parametrize(("precision", "swapped"), [("fp32", True), ("bf16", False)])
def test_only_a_learner_in_fp32_gets_them(precision, swapped, tmp_path):
    path = save_random_model(tmp_path, head_dim=32)  # wide enough for the kernels' parity check in bf16
    model = Learner(make_config(model=path, precision=precision), "tree").model
    linears = [module for module in model.modules() if isinstance(module, nn.Linear)]
    assert {"forward" in vars(linear) for linear in linears} == {swapped}


@needs_kernels
@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_model_trains_to_the_stock_gradient(checkpointing, tmp_path):
    path = save_random_model(tmp_path)
    config = make_config(model=path, optim={"activation_checkpointing": checkpointing})
    learner = Learner(config, "tree")
    assert "forward" in vars(learner.model.lm_head)
    stock = stock_model(path)
    call = make_call([7, 9] * 20, [8, 9, 10])
    [pack] = pack_calls([call], config.memory)
    token_logprobs(learner.model, pack, "tree")[0].sum().backward()
    stock_logprobs(stock, call).sum().backward()
    for name, parameter in learner.parameters.items():
        torch.testing.assert_close(parameter.grad, stock.get_parameter(name).grad, atol=1e-3, rtol=1e-4)


def test_a_users_own_forward_is_kept():
    layer = nn.Linear(4, 4)
    layer.forward = lambda x: x
    assert _products.linear_forwards(layer) == {}


def missing(*arguments):
    raise AttributeError


@pytest.mark.parametrize("operator", ["_onednn_output", "_onednn_input_grad", "_onednn_weight_grad"])
@pytest.mark.parametrize("fault", ["missing", "wrong"])
def test_an_operator_that_torch_has_dropped_or_changed_is_not_used(operator, fault, monkeypatch):
    right = getattr(_products, operator)
    monkeypatch.setattr(_products, operator, missing if fault == "missing" else lambda a, b: 2 * right(a, b))
    monkeypatch.setattr(_products, "_onednn_agrees", _products._onednn_agrees.__wrapped__)
    assert _products.linear_forwards(nn.Linear(4, 4)) == {}
