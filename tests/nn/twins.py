"""Dynamic modules beside PyTorch's own, with the same weights."""

import torch
from torch import nn

import monolith_torch as mt

# Row `n` of a PyTorch table stands for the raw id `RAW[n]`.
RAW = torch.tensor([0, -1, 2**63 - 1, -(2**63), *(n << 40 for n in range(1, 17))])


def numbers(*shape, seed=0):
    return torch.randint(len(RAW), shape, generator=torch.Generator().manual_seed(seed))


def twin_of(dynamic, kind=torch.nn.Embedding, **options):
    """A PyTorch table that starts where the empty `dynamic` would."""
    return kind.from_pretrained(dynamic.init_rows(RAW), freeze=False, **options)


def loss_of(vectors):
    """A loss whose gradient differs from place to place, and depends on the weights."""
    targets = torch.arange(vectors.numel()).view(vectors.shape).sin()
    return (vectors - targets).square().sum() / 10


def step(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def trained(module, ids=RAW):
    step(mt.optim.Adagrad(mt.sparse_parameters(module), lr=0.1), loss_of(module(ids)))
    return module


def assert_same_rows(dynamic, twin):
    with torch.no_grad():
        torch.testing.assert_close(dynamic.lookup(RAW)[0], twin.weight)


def assert_same_state(module, expected):
    torch.testing.assert_close(module.state_dict(), expected, rtol=0, atol=0)


class Model(nn.Module):
    def __init__(self, table):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.head = table, nn.Linear(4, 2)

    def forward(self, numbers):
        return self.head(self.table(numbers if isinstance(self.table, nn.Embedding) else RAW[numbers]))


def dynamic_model(**options):
    return Model(mt.DynamicEmbedding(4, init_scale=0.3, seed=0, **options))
