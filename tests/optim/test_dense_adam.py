import copy

import pytest
import torch
from torch import nn

import monolith_torch as mt
from monolith_torch.optim import dense_adam


@pytest.mark.parametrize(
    ("settings", "is_taken"),
    [
        ({}, True),
        ({"betas": (0.5, 0.9), "eps": 1e-3}, True),
        ({"weight_decay": 0.1}, False),
        ({"amsgrad": True}, False),
    ],
)
def test_it_steps_as_torch_does(settings, is_taken):
    torch.manual_seed(0)
    theirs = copy.deepcopy(ours := nn.Sequential(nn.Linear(7, 5), nn.Linear(5, 1)))
    fused = torch.optim.Adam(ours.parameters(), 0.01, fused=True, **settings)
    optimizers = {
        ours: mt.optim.Combined(fused),
        theirs: torch.optim.Adam(theirs.parameters(), 0.01, **settings),
    }
    for number, inputs in enumerate(torch.randn(20, 3, 7)):
        for model, optimizer in optimizers.items():
            optimizer.zero_grad()
            optimizer.param_groups[0]["lr"] *= 0.9
            (model if number % 3 == 0 else model[0])(inputs).square().sum().backward()
            optimizer.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    torch.testing.assert_close(fused.state_dict()["state"], optimizers[theirs].state_dict()["state"])
    assert dense_adam.take_step(fused) == is_taken


def test_a_hook_on_the_optimizer_is_called_at_each_step():
    adam, calls = torch.optim.Adam((layer := nn.Linear(2, 1)).parameters(), fused=True), []
    adam.register_step_post_hook(lambda *_: calls.append(1))
    layer(torch.ones(2)).backward()
    for _ in range(3):
        mt.optim.Combined(adam).step()
    assert len(calls) == 3
