"""Whole updates and CAPO, against gradients of separate sequences through a stock model."""

import copy
import functools
import random

import pytest
import torch
from common import (
    FAMILIES,
    TASK,
    episode_of,
    gradients,
    make_call,
    make_config,
    make_updater,
    random_calls,
    relative_error,
    save_random_model,
    stock_logprobs,
    stock_model,
    update_gradient,
    weights,
)
from pytest import approx

from nanocapo import capo, losses, ppo, train
from nanocapo import model as loading
from nanocapo.learner import Minibatch
from nanocapo.records import ACTION, ARGS
from nanocapo.runtime import Runtime
from nanocapo.tree import pack_calls

SMALL_PACKS = {"pack_nodes": 30}


def random_episodes(seed=0):
    calls = random_calls(random.Random(seed), 12)
    return [episode_of(*calls[i : i + 3]) for i in range(0, 12, 3)]


def probed(config, episodes):
    return capo.probe(loading.load_model(config.model, "tree", torch.float32), "tree", episodes, config)


def route_gradient(path, episodes, routes, own_count=False):
    """-A log p over the tokens of some routes, with a forward and a backward pass of its own."""
    model, calls = stock_model(path), [call for episode in episodes for call in episode.calls]
    terms = torch.cat([-call.advantage * stock_logprobs(model, call) for call in calls])
    chosen = torch.tensor([route in routes for call in calls for route in call.routes])
    return gradients(model, terms[chosen].sum() / (chosen.sum() if own_count else len(terms)))


def unit_mask(name, parameter, units):
    mask = torch.zeros_like(parameter)
    if ".mlp." in name:
        (mask.T if "down_proj" in name else mask)[units[int(name.split(".")[2])]] = 1
    return mask


def test_the_routing_example():
    """The one that capo.py opens with: one MLP layer of four units, each a bias."""
    gate = torch.nn.ParameterDict({"bias": torch.zeros(4)})
    model = torch.nn.ModuleDict({"layers": torch.nn.ModuleList([torch.nn.Module()])})
    model.layers[0].mlp = torch.nn.ModuleDict({"gate_proj": gate})
    routing = capo.Routing("units", "", "", 4, {"action": [[0, 1]], "args": [[1, 2]]})
    gradients = capo.RouteGradients(model, routing)
    terms = torch.tensor([[2.0, 4, 6, 8], [1, 1, 1, 1]]) @ gate.bias
    gradients.backward(gradients.split(terms, torch.tensor([ACTION, ARGS])))
    gradients.combine()
    assert gate.bias.grad.tolist() == [2, 5, 1, 0]


@pytest.mark.parametrize("engine", ["tree", "hf"])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_grpo_gradient(engine, checkpointing, tmp_path):
    path, episodes = save_random_model(tmp_path), random_episodes()
    optim = {"activation_checkpointing": checkpointing}
    found, _ = update_gradient(
        make_config(model=path, engine=engine, memory=SMALL_PACKS, optim=optim), episodes
    )
    assert relative_error(found, route_gradient(path, episodes, (ACTION, ARGS))) < 1e-5


@pytest.mark.parametrize(("seed", "denominator"), [(0, "shared"), (1, "shared"), (2, "route")])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_routed_gradient_equals_two_independent_passes(family, seed, denominator, tmp_path):
    path, episodes = save_random_model(tmp_path, family), random_episodes(seed)
    config = make_config(model=path, capo={"mode": "units", "denominator": denominator}, memory=SMALL_PACKS)
    config.optim.activation_checkpointing = seed == 1
    routing = probed(config, episodes)
    assert routing.units["action"] != routing.units["args"]
    found, metrics = update_gradient(config, episodes, routing)

    action, args = (route_gradient(path, episodes, [r], denominator == "route") for r in (ACTION, ARGS))
    expected = {
        name: action[name] * unit_mask(name, action[name], routing.units["action"])
        + args[name] * unit_mask(name, args[name], routing.units["args"])
        for name in action
        if ".mlp." in name
    }
    assert relative_error(found, expected) < 1e-5
    action, args = (torch.cat([side[name].flatten() for name in expected]) for side in (action, args))
    assert metrics["grad_norm_action"] == approx(action.norm().item(), rel=1e-4)
    assert metrics["grad_norm_args"] == approx(args.norm().item(), rel=1e-4)
    assert metrics["route_cosine"] == approx(torch.cosine_similarity(action, args, 0).item(), abs=1e-4)


def test_an_unmeasured_step_has_the_same_gradient_and_no_route_metrics(tmp_path):
    path, episodes = save_random_model(tmp_path, mlp_bias=True), random_episodes()
    usual, sparing = (
        make_config(model=path, capo={"mode": "units", "measure_every": every}, memory=SMALL_PACKS)
        for every in (1, 2)
    )
    routing = probed(usual, episodes)
    expected, usual_metrics = update_gradient(usual, episodes, routing)
    found, metrics = update_gradient(sparing, episodes, routing)
    assert relative_error(found, expected) == 0
    of_routes = {"route_cosine", "grad_norm_action", "grad_norm_args", "grad_kept_action", "grad_kept_args"}
    assert usual_metrics.keys() - metrics.keys() == of_routes


@pytest.mark.parametrize("family", FAMILIES)
def test_weights_of_one_are_plain_grpo(family, tmp_path):
    path, episodes = save_random_model(tmp_path, family), random_episodes()
    loss = {"name": "clipped", "kl": 0.1, "entropy": 0.05}
    ones = capo.Routing("layers", path, "", 0, weights={"action": [1.0] * 3, "args": [1.0] * 3})
    routed, _ = update_gradient(make_config(model=path, loss=loss, capo={"mode": "layers"}), episodes, ones)
    assert relative_error(routed, update_gradient(make_config(model=path, loss=loss), episodes)[0]) < 1e-5


def test_layers_routing_scales_each_layer_and_leaves_the_rest(tmp_path):
    path, episodes = save_random_model(tmp_path), random_episodes()
    config = make_config(model=path, capo={"mode": "layers"})
    routing = probed(config, episodes)
    action, args = (route_gradient(path, episodes, [route]) for route in (ACTION, ARGS))

    def scale(route, name):
        return routing.weights[route][int(name.split(".")[2])] if ".layers." in name else 1

    expected = {
        name: scale("action", name) * action[name] + scale("args", name) * args[name] for name in args
    }
    assert relative_error(update_gradient(config, episodes, routing)[0], expected) < 1e-5


@pytest.mark.parametrize(("mode", "lora"), [("units", None), ("random", None), ("units", {"rank": 2})])
@pytest.mark.parametrize("family", FAMILIES)
def test_nothing_outside_both_partitions_moves(family, mode, lora, tmp_path):
    path, episodes = save_random_model(tmp_path / "start", family), random_episodes()
    config = make_config(model=path, capo={"mode": mode}, lora=lora, optim={"lr": 0.01, "epochs": 3})
    routing = probed(config, episodes)
    updater = make_updater(config, routing)
    updater.update(episodes, step=1)
    loading.save_model(updater.policy.gather_weights(), config, tmp_path / "end")

    before, after = weights(path), weights(tmp_path / "end")
    union = [action + args for action, args in zip(routing.units["action"], routing.units["args"])]
    for name in before:
        inside, moved = unit_mask(name, before[name], union).bool(), before[name] != after[name]
        assert not moved[~inside].any()
        assert not inside.any() or moved[inside].float().mean() > 0.99


def test_units_are_those_most_active_where_a_route_is_predicted(tmp_path):
    path, episodes = save_random_model(tmp_path), random_episodes()
    model, seen, sums = stock_model(path), [], torch.zeros(2, 44)
    model.model.layers[1].mlp.down_proj.register_forward_pre_hook(lambda _, x: seen.append(x[0][0].detach()))
    for call in (call for episode in episodes for call in episode.calls):
        stock_logprobs(model, call)
        for position, route in enumerate(call.routes, len(call.prompt_ids) - 1):
            sums[route] += seen[-1][position].relu()
    routing = probed(make_config(model=path, capo={"mode": "units"}), episodes)
    assert routing.units["action"][1] == sorted(sums[ACTION].topk(11).indices.tolist())
    assert routing.units["args"][1] == sorted(sums[ARGS].topk(11).indices.tolist())


def test_layer_signals(tmp_path):
    path, call = save_random_model(tmp_path), make_call([5, 6, 7], [8, 9, 10], routes=[ARGS, ACTION, ARGS])
    found = capo.layer_signals(loading.load_model(path, "tree", torch.float32), "tree", [call])[:, ACTION, 1]

    model, outputs = stock_model(path), []
    hook = model.model.layers[1].register_forward_hook(lambda _, __, output: outputs.append(output))
    nll = -stock_logprobs(model, call)[1]  # the action token, which position 3 predicts
    hook.remove()
    states, scale = outputs[0][0], torch.tensor([1, 1, 1, 0.9, 1, 1])[:, None]
    separation = (states[4] - (states[3] + states[5]) / 2).norm() / 32**0.5
    gradient = torch.autograd.grad(nll, outputs[0])[0][0, 3].norm()
    model.model.layers[1].register_forward_hook(lambda _, __, output: output * scale)
    damping = (-stock_logprobs(model, call)[1] - nll).abs()
    assert found.tolist() == approx([separation.item(), gradient.item(), damping.item()], abs=1e-4)


def test_layer_signals_weigh_each_call_alike_whatever_its_length(tmp_path):
    model = loading.load_model(save_random_model(tmp_path), "tree", torch.float32)
    calls = [make_call([5, 6], [8, 9], routes=[0, 1]), make_call([7], [5, 6, 7, 8], routes=[0, 1, 1, 1])]
    first, second = (capo.layer_signals(model, "tree", [call])[1:] for call in calls)
    assert torch.allclose(capo.layer_signals(model, "tree", calls)[1:], (first + second) / 2)


def test_layer_weights():
    # Scores: args [0, 1], action [1, 0]. In layer 0 their mean is 0.1, so the residuals are -0.1 and 0.9.
    signals = torch.tensor([[2.0, 5.0], [7.0, 1.0]]).expand(3, 2, 2)
    found = capo.layer_weights(signals, torch.tensor([0.9, 0.1]), strength=0.2)
    assert found.flatten().tolist() == approx([1 - 0.2 / 9, 1 + 0.2 / 9, 1.2, 0.8])


def test_a_non_finite_step_is_skipped_and_counted():
    updater = make_updater(make_config())
    before = updater.policy.gather_weights()
    before = {name: weight.clone() for name, weight in before.items()}
    assert updater.update([episode_of(make_call([5], [6], float("nan")))], 1)["nonfinite_steps"] == 1
    assert relative_error(updater.policy.gather_weights(), before) == 0
    assert updater.update([episode_of(make_call([5], [6]))], 2)["nonfinite_steps"] == 0


@pytest.mark.parametrize("pack_nodes", [1, 100])
@pytest.mark.parametrize(("average", "expected"), [("token", 0.1), ("episode", 0.5)])
def test_the_mean_is_over_the_whole_batch(pack_nodes, average, expected):
    episodes = [episode_of(make_call([5], [6], -1.0)), episode_of(make_call([7], [8] * 9, 0.0))]
    loss = {"name": "clipped", "kl": 1.0}  # 0 as yet, but it keeps the second reply in the batch
    config = make_config(memory={"pack_nodes": pack_nodes}, optim={"average": average})
    assert update_gradient(config, episodes)[1]["loss"] == approx(expected)
    config = make_config(memory={"pack_nodes": pack_nodes}, optim={"average": average}, loss=loss)
    assert update_gradient(config, episodes)[1]["loss"] == approx(expected, abs=1e-6)


def test_equal_calls_both_count():
    def norm(*advantages):
        episodes = [episode_of(make_call([5, 6], [7, 8], advantage)) for advantage in advantages]
        return update_gradient(make_config(), episodes)[1]["grad_norm"]

    assert norm(1.0, -1.0) == 0
    assert norm(3.0, -1.0) == approx(norm(1.0)) and norm(1.0) > 0


def test_small_steps_add_up_under_bf16():
    learner = make_updater(make_config(precision="bf16")).policy
    weight = learner.parameters["model.norm.weight"]
    for _ in range(100):
        weight[0].backward()
        learner.clip_and_step(lr=1e-6)
    assert weight[0].item() == approx(0.9999, abs=5e-6)


def test_old_log_probs_stay_those_from_before_the_first_update(tmp_path):
    config = make_config(model=save_random_model(tmp_path), optim={"lr": 0.01, "epochs": 2, "minibatches": 2})
    updater = make_updater(config)
    assert updater.update(random_episodes(), 1)["clip_fraction"] > 0.1
    assert {state["step"].item() for state in updater.policy.optimizer.state.values()} == {4}


def test_the_reference_stays_the_starting_model(tmp_path):
    path, episodes = save_random_model(tmp_path / "start"), random_episodes()
    config = make_config(model=path, loss={"name": "clipped", "kl": 0.1}, optim={"lr": 0.003})
    updater = make_updater(config)
    assert updater.update(episodes, 1)["kl"] == approx(0, abs=1e-6)
    loading.save_model(updater.policy.gather_weights(), config, tmp_path / "end")
    start, end, calls = (
        stock_model(path),
        stock_model(tmp_path / "end"),
        [c for e in episodes for c in e.calls],
    )
    d = torch.cat([stock_logprobs(start, call) - stock_logprobs(end, call) for call in calls])
    assert updater.update(episodes, 2)["kl"] == approx((d.exp() - d - 1).mean().item(), rel=1e-3)


def test_the_gradient_is_clipped_once_as_a_whole():
    learner = make_updater(make_config(optim={"clip": 1.0})).policy
    weight = learner.parameters["model.norm.weight"]
    (3 * weight[0] + 4 * weight[1]).backward()
    assert learner.clip_and_step(lr=1e-3)["grad_norm"] == 5
    assert learner.optimizer.state[weight]["exp_avg"][:2].tolist() == approx([0.06, 0.08])  # (1 - beta) g / 5


def test_a_users_metrics_are_means_whatever_their_names():
    updater = make_updater(make_config())
    updater.runtime.loss = functools.partial(
        lambda t: (-t.logprob, {"pg_loss": torch.tensor([1.0, 2.0, 6.0])})
    )
    assert updater.update([episode_of(make_call([1], [2, 3, 4]))], step=1)["pg_loss"] == 3


def test_without_any_advantage_the_update_is_skipped():
    assert make_updater(make_config()).update([episode_of(make_call([5], [6], 0.0))], 1) == {"skipped": 1.0}


def test_the_critic_learns_the_return_where_a_token_is_predicted(tmp_path):
    config = make_config(model=save_random_model(tmp_path), critic={"lr": 0.01})
    updater = make_updater(config)
    episodes = [
        episode_of(make_call([5, 6], [7]), reward=1.0),
        episode_of(make_call([5, 6], [8]), reward=0.0),
    ]
    found = [updater.update(episodes, step)["value_loss"] for step in range(1, 41)]
    # V = 0 gives (1/2 + 0) / 2. Blind to the sampled token, the best V is 1/2, which gives 1/8.
    assert found[0] == approx(0.25) and min(found) >= 0.125 - 1e-6 and found[-1] < 0.135


def test_the_reference_is_another_model_at_the_sampling_temperature(tmp_path):
    paths = [
        save_random_model(tmp_path / "policy"),
        save_random_model(tmp_path / "other", "mistral", 1, sliding_window=4),
    ]
    settings = {"loss": {"name": "clipped", "kl": 0.1}, "sampling": {"temperature": 0.5}}
    episodes = random_episodes()
    _, metrics = update_gradient(make_config(model=paths[0], reference=paths[1], **settings), episodes)
    policy, other = map(stock_model, paths)
    calls = [call for episode in episodes for call in episode.calls]
    d = torch.cat([stock_logprobs(other, call, 0.5) - stock_logprobs(policy, call, 0.5) for call in calls])
    assert metrics["kl"] == approx((d.exp() - d - 1).mean().item(), rel=1e-3)


@pytest.mark.parametrize("edit", ["a new entry", "a new default"])
def test_a_kl_term_from_an_edit_to_losses_has_its_reference(edit, tmp_path, monkeypatch):
    if edit == "a new entry":
        monkeypatch.setitem(losses.LOSSES, "anchored", lambda tokens: losses.clipped(tokens, kl=0.1))
    else:
        monkeypatch.setattr(losses.clipped, "__defaults__", (0.2, 0.2, 0.1, 0.0, "k3"))
    loss = "anchored" if edit == "a new entry" else "clipped"
    updater = make_updater(make_config(model=save_random_model(tmp_path), loss=loss, optim={"lr": 0.003}))
    updater.update(random_episodes(), 1)
    assert updater.update(random_episodes(), 2)["kl"] > 1e-3


def test_no_kl_is_logged_where_none_was_measured():
    assert "kl" not in update_gradient(make_config(), [episode_of(make_call([5], [6]))])[1]


@pytest.mark.parametrize(("step", "share"), [(1, 0.5), (2, 1.0), (5, 0.5)])
def test_policy_and_critic_follow_the_learning_rate_schedule(step, share):
    optim = {"lr": 0.01, "warmup": 2, "decay": "linear"}
    updater = make_updater(make_config(steps=6, optim=optim, critic={"lr": 0.1}))
    learners = {0.01: updater.policy, 0.1: updater.critic}
    before = {lr: copy.deepcopy(learner.gather_weights()) for lr, learner in learners.items()}
    updater.update([episode_of(make_call([5], [6]))], step)
    for lr, learner in learners.items():  # Adam's first step moves a weight by its learning rate
        moved = max((w - before[lr][name]).abs().max() for name, w in learner.gather_weights().items())
        assert moved.item() == approx(share * lr, rel=1e-3)


def test_the_critics_loss_is_clipped_once_its_values_have_moved(tmp_path):
    critic = {"lr": 0.01, "value_clip": 0.001}
    updater = make_updater(make_config(model=save_random_model(tmp_path), critic=critic, optim={"epochs": 2}))
    found = updater.update([episode_of(make_call([5, 6], [7]), reward=1.0)], 1)["value_loss"]
    assert found == approx((1 + 0.999**2) / 4)  # V = 0, and then V counts as no more than 0.001


def test_three_routes_and_a_rule_of_ones_own(tmp_path):
    path, episodes, rng = save_random_model(tmp_path), random_episodes(), random.Random(0)
    for call in (call for episode in episodes for call in episode.calls):
        call.routes = rng.choices(range(3), k=len(call.routes))
    names = ["args", "action", "reasoning"]
    settings = {"mode": "units", "routes": names}
    config = make_config(model=path, capo=settings | {"rule": "examples/three_routes.py:selectivity"})
    routing = probed(config, episodes)
    assert routing.units != probed(make_config(model=path, capo=settings), episodes).units

    found, metrics = update_gradient(config, episodes, routing)
    expected = dict.fromkeys(found, 0)
    for number, route in enumerate(names):
        gradient = route_gradient(path, episodes, [number])
        for name in found:
            expected[name] += gradient[name] * unit_mask(name, gradient[name], routing.units[route])
    assert relative_error(found, expected) < 1e-5 and metrics["grad_norm_reasoning"] > 0


def test_truncated_importance_sampling_weighs_by_the_samplers_log_probs(tmp_path):
    path, call = save_random_model(tmp_path), make_call([5, 6], [7, 8])
    model = stock_model(path)
    logprobs = stock_logprobs(model, call)
    call.logprobs = (logprobs - torch.tensor([0.5, 9.0]).log()).tolist()  # ratios of 0.5, and 9 cut to 2
    config = make_config(model=path, loss="examples/truncated_importance.py:loss")
    found, metrics = update_gradient(config, [episode_of(call)])
    expected = gradients(model, -(0.5 * logprobs[0] + 2 * logprobs[1]) / 2)
    assert relative_error(found, expected) < 1e-4 and metrics["truncated"] == 0.5


def test_distillation_follows_the_teachers_log_probs(tmp_path):
    student, teacher = (save_random_model(tmp_path / str(seed), seed=seed) for seed in (0, 1))
    call, model = make_call([5, 6], [7, 8], advantage=0.0), stock_model(student)
    config = make_config(model=student, reference=teacher, loss="examples/distill.py:loss")
    logprobs = stock_logprobs(model, call)
    advantage = (stock_logprobs(stock_model(teacher), call) - logprobs).detach()
    found, _ = update_gradient(config, [episode_of(call)])
    assert relative_error(found, gradients(model, -(advantage * logprobs).mean())) < 1e-4


def test_routing_keeps_opposed_gradients_from_cancelling(tmp_path):
    """One token is pushed up as an action and down as an argument, so the plain gradient is 0."""
    path = save_random_model(tmp_path)
    episodes = [episode_of(make_call([5, 6], [7], 1.0, [ACTION]), make_call([5, 6], [7], -1.0, [ARGS]))]
    halves = {"args": [list(range(22))] * 3, "action": [list(range(22, 44))] * 3}
    routing = capo.Routing("units", path, "", 44, halves)
    routed, metrics = update_gradient(make_config(model=path, capo={"mode": "units"}), episodes, routing)

    action = {name: x for name, x in route_gradient(path, episodes, [ACTION]).items() if name in routed}
    kept = {name: x * unit_mask(name, x, halves["action"]) for name, x in action.items()}
    assert relative_error(routed, {name: kept[name] - (x - kept[name]) for name, x in action.items()}) < 1e-5
    assert metrics["route_cosine"] == approx(-1, abs=1e-5)
    assert metrics["grad_kept_args"] == approx(relative_error(kept, action), abs=1e-4)
    assert metrics["grad_kept_args"] ** 2 + metrics["grad_kept_action"] ** 2 == approx(1, abs=1e-4)


def test_the_probe_reads_every_trained_role_or_says_that_it_cannot(capsys):
    def episode(role, reward):
        return episode_of(make_call([5], [6, 7], routes=[ACTION, ARGS], role=role), reward=reward)

    episodes = [episode("central", 1)] * 3 + [episode("researcher", 1)] * 2 + [episode("reporter", 0)]
    settings = make_config(capo={"probe_max_episodes": 1}).capo
    assert [call.role for call in capo._successful_calls(episodes, settings)] == ["central", "researcher"]
    [warning] = capsys.readouterr().err.splitlines()
    assert "role reporter" in warning


@pytest.mark.parametrize(
    ("values", "explained"), [([0.0, 0.0], 0.0), ([0.25, 0.75], 0.75), ([1.0, 0.0], -3.0)]
)
def test_the_critics_explained_variance(values, explained):
    critic = make_updater(make_config(critic={})).critic
    columns = {"value": torch.tensor(values), "return": torch.tensor([0.0, 1.0])}
    call = make_call([5], [6, 7])
    batch = Minibatch([call], pack_calls([call], critic.config.memory), columns)
    assert ppo.train_critic(critic, batch, 1.0)["explained_variance"] == approx(explained)


def test_the_probe_is_spread_over_the_questions():
    episodes = [episode_of(make_call([n // 8], [6, 7], routes=[ACTION, ARGS])) for n in range(40)]
    for episode in episodes:
        episode.question = str(episode.calls[0].prompt_ids)
    calls = capo._successful_calls(episodes, make_config(capo={"probe_max_episodes": 7}).capo)
    assert [call.prompt_ids[0] for call in calls] == [0, 1, 2, 3, 4, 0, 1]


@pytest.mark.parametrize("mode", ["units", "random"])
def test_units_in_layers_of_unequal_width(mode, tmp_path):
    shape = {"vocab_size_per_layer_input": 900, "hidden_size_per_layer_input": 8, "global_head_dim": 8}
    shape |= {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
    shape["layer_types"] = ["sliding_attention", "full_attention"] * 2
    path, episodes = save_random_model(tmp_path, "gemma4_text", **shape), random_episodes()
    config = make_config(model=path, capo={"mode": mode})
    routing = capo.probe(loading.load_model(path, "hf", torch.float32), "hf", episodes, config)
    assert [len(units) for units in routing.units["action"]] == [11, 11, 22, 22]
    found, _ = update_gradient(config, episodes, routing)
    action, args = (route_gradient(path, episodes, [route]) for route in (ACTION, ARGS))
    expected = {
        name: action[name] * unit_mask(name, action[name], routing.units["action"])
        + args[name] * unit_mask(name, args[name], routing.units["args"])
        for name in found
    }
    assert relative_error(found, expected) < 1e-4


def test_an_advantage_function_is_called_once_for_a_tied_group():
    runtime, groups = Runtime(make_config(harness="direct", budget={"reply": 1}, refills=1)), []
    runtime.advantage = lambda rewards: groups.append(rewards) or torch.zeros(len(rewards))
    played, chosen, _ = train.explore(runtime, lambda step, attempt: [TASK], "rl", 1)
    assert (len(groups), len(played), chosen) == (2, 8, [])


def test_a_loss_that_reads_its_minibatch_does_not_depend_on_the_packs(tmp_path):
    path, episodes = save_random_model(tmp_path), random_episodes()
    loss = {"name": "examples/cispo.py:cispo", "share": 0.3}
    calls = [call for episode in episodes for call in episode.calls]
    model, entropies = stock_model(path), []
    for call in calls:
        logits = model(torch.tensor([call.prompt_ids + call.sampled_ids])).logits[0]
        entropies += torch.distributions.Categorical(logits=logits).entropy()[len(call.prompt_ids) - 1 : -1]
    entropy = torch.stack(entropies).detach()
    kept = entropy >= entropy.quantile(0.7) - 1e-5
    terms = torch.cat([-call.advantage * stock_logprobs(model, call) for call in calls])
    expected = gradients(model, (terms * kept).mean())
    for positions in (4, 1024):
        config = make_config(model=path, loss=loss, memory={"pack_positions": positions})
        found, row = update_gradient(config, episodes)
        assert relative_error(found, expected) < 1e-4 and 0.25 < row["tokens_kept"] < 0.5


@pytest.mark.parametrize(
    ("rewards", "step", "reason"), [([0, 0], 2, "skipped"), ([0, 1], 1, "critic_warmup")]
)
def test_only_the_critic_learns_while_it_warms_up_or_no_episode_gains(rewards, step, reason):
    updater = make_updater(make_config(critic={"lr": 0.1, "warmup": 1}))

    def play(rewards):
        return [episode_of(make_call([5, 6], [7 + i, 9]), reward=reward) for i, reward in enumerate(rewards)]

    assert updater.update(play([1, 0]), step=2)["grad_norm"] > 0  # the critic now errs, and Adam has momentum
    before = {name: weight.clone() for name, weight in updater.policy.parameters.items()}
    row = updater.update(play(rewards), step)
    assert row[reason] == 1 and row["value_loss"] > 0 and updater.critic.steps == 2
    assert all(torch.equal(weight, before[name]) for name, weight in updater.policy.parameters.items())
