"""The built-in models, and some such as users write."""

import torch
from torch import nn

import monolith_torch as mt

# Those that rank, whatever the features.
NAMES = sorted(set(mt.models.__all__) - {"Model", "DIN", "SASRec", "TwoTower"})
MODELS = [getattr(mt.models, name) for name in NAMES]


class Dot(mt.models.Model):
    def forward(self, batch):
        vectors, _ = self.embed(batch)
        return (vectors["user"] * vectors["item"]).sum(dim=1)


class Plain(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.user, self.item = mt.DynamicEmbeddingBag(4), mt.DynamicEmbeddingBag(4)
        self.top = nn.Sequential(nn.Linear(8, 3), nn.ReLU(), nn.Linear(3, len(features.labels)))

    def vectors(self, batch):
        return torch.cat([self.user(batch.ids["user"]), self.item(batch.ids["item"])], dim=1)

    def forward(self, batch):
        return self.top(self.vectors(batch))


class Towers(Plain):
    def __init__(self, features):
        super().__init__(features)
        self.top = nn.ModuleList(nn.Linear(8, 1) for _ in features.labels)

    def forward(self, batch):
        vectors = self.vectors(batch)
        return torch.cat([tower(vectors) for tower in self.top], dim=1)
