"""The trainer sends each token to the experts that it met when it was sampled."""

import base64

import numpy as np
import pytest
import torch
from answers import PROMPTS, ask_at_once
from backends import BACKENDS
from blocks import make_native
from clients import replica
from families import load_family
from learners import assert_all_same
from tiny import make_adapter
from trainers import make_trainer, reference_loss, trained_parameters

# Of the tiny Qwen3-MoE.
LAYERS, EXPERTS, CHOSEN = 2, 7, 3


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_native(tmp_path_factory.mktemp("model"), "qwen3_moe")


def routers(model):
    return [module for name, module in model.named_modules() if name.endswith("mlp.gate")]


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_replica_reports_the_experts_of_cached_and_of_new_tokens(folder, backend):
    model, chosen = load_family(folder), []
    for router in routers(model):
        router.register_forward_hook(lambda _, __, outputs: chosen.append(outputs[2]))
    with replica(folder, backend, max_num_batched_tokens=45) as server:
        answers = ask_at_once(server, PROMPTS, routes_from=0)
    for _, choice in answers:
        chosen.clear()
        model(torch.tensor([choice["prompt_token_ids"] + choice["token_ids"][:-1]]))
        expected = torch.stack(chosen, 1).numpy()
        routes = np.frombuffer(base64.b64decode(choice["routes"]), np.int16).reshape(expected.shape)
        known = routes >= 0
        assert (routes == expected)[known].all()
        # Only the last block skips tokens, and none that a token was sampled from.
        assert known[:, 0].all() and known[-len(choice["token_ids"]) :].all()


@pytest.mark.parametrize("settings", [{}, {"gradient_checkpointing": True}, {"backend": "portable"}], ids=str)
def test_gradients_follow_the_given_routes_where_they_are_valid(folder, tmp_path, settings):
    torch.manual_seed(0)
    prompt, completion = PROMPTS[2], [5, 6, 7, 8, 9]
    routes = torch.rand(len(prompt) + len(completion) - 1, LAYERS, EXPERTS).argsort()[..., :CHOSEN]
    routes[3], routes[-2, 1], routes[-1, 0, 1] = -1, -1, EXPERTS
    valid = ((routes >= 0) & (routes < EXPERTS)).all(-1, keepdim=True)
    adapter = make_adapter(folder, tmp_path / "adapter", target_modules=["q_proj", "o_proj"])
    model = load_family(folder, adapter)
    for layer, router in enumerate(routers(model)):

        def replay(_, __, outputs, layer=layer):
            logits, _, own = outputs
            choices = torch.cat([torch.where(valid[:, layer], routes[:, layer], own[:-1]), own[-1:]])
            return logits, logits.softmax(-1).gather(1, choices), choices

        router.register_forward_hook(replay)
    sample = (completion, [-9.0] * len(completion), -1.0)
    loss = reference_loss(model, [(prompt, [sample])])
    loss.backward()

    trainer = make_trainer(folder, adapter, **settings)
    assert trainer.route_width == LAYERS * CHOSEN
    assert trainer.compute_gradients([(prompt, [sample])])["loss"] != pytest.approx(loss.item(), rel=1e-3)
    replayed = trainer.compute_gradients([(prompt, [(*sample, [], [], routes.flatten(1).tolist())])])
    assert replayed["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert_all_same(trainer.gradients(), {name: weight.grad for name, weight in trained_parameters(model).items()})
