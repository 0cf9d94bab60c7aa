"""A transformer in which each event sees only those before it."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from monolith_torch.features.ragged import offsets_of

_EVENTS_AT_ONCE = 1 << 13
_EVENTS_KEPT = 1 << 16  # beyond this, activations are recomputed in the backward pass
_PADDING = 1 << 9  # this many padded positions cost about as much as one more call


class QuickDropout(nn.Dropout):
    """Draws four random values at once. On a CPU, PyTorch's dropout takes a sixth of a transformer's step."""

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        if not (self.training and self.p and values.is_cpu):
            return super().forward(values)
        words = torch.empty(-(-values.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
        draws = words.view(torch.int16)[: values.numel()].view(values.shape)
        return values * (draws >= int(self.p * 2**16) - 2**15).to(values.dtype).div_(1 - self.p)


class CausalBlock(nn.Module):
    def __init__(self, dim: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.dropout = heads, QuickDropout(dropout)
        self.attending = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, 3 * dim))
        self.attended = nn.Linear(dim, dim)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(dim), nn.Linear(dim, dim), nn.ReLU(), nn.Linear(dim, dim)
        )

    def forward(self, events: torch.Tensor) -> torch.Tensor:
        query, key, value = self.attending(events).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        events = events + self.dropout(self.attended(mixed.transpose(1, 2).flatten(2)))
        return events + self.dropout(self.feed_forward(events))


class CausalEncoder(nn.Module):
    def __init__(self, dim: int, length: int, blocks: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.places, self.dropout = nn.Parameter(torch.randn(length, dim) * 0.02), QuickDropout(dropout)
        self.blocks = nn.Sequential(
            *(CausalBlock(dim, heads, dropout) for _ in range(blocks)), nn.LayerNorm(dim)
        )

    def forward(self, windows: torch.Tensor) -> torch.Tensor:
        """Keeps the shape `[windows, events, dim]`. Padding goes at the end, where nothing attends to it."""
        return self.blocks(self.dropout(windows + self.places[: windows.shape[1]]))

    def at(
        self, events: torch.Tensor, lengths: np.ndarray, owners: np.ndarray, places: np.ndarray
    ) -> torch.Tensor:
        """The outputs at `places` of the windows `owners`, whose `events` lie end to end, longest first."""
        starts, outputs, asked = offsets_of(lengths), [events[:0]], [np.empty(0, np.int64)]
        first, is_large = 0, torch.is_grad_enabled() and len(events) > _EVENTS_KEPT
        while first < len(lengths):
            longest = int(lengths[first])
            alike = lengths[first : first + max(_EVENTS_AT_ONCE // longest, 1)]
            last = first + int(np.searchsorted((longest - alike).cumsum(), _PADDING, side="right"))
            padded = np.minimum(
                starts[first:last, None] + np.arange(longest), starts[first + 1 : last + 1, None] - 1
            )
            asked.append(rows := np.flatnonzero((owners >= first) & (owners < last)))
            chosen = (owners[rows] - first) * longest + places[rows]
            given = events[starts[first] : starts[last]], padded - starts[first], chosen
            outputs.append(
                checkpoint(self._some, *given, use_reentrant=False) if is_large else self._some(*given)
            )
            first = last
        return torch.cat(outputs).index_select(
            0, torch.from_numpy(np.concatenate(asked).argsort()).to(events.device)
        )

    def _some(self, events: torch.Tensor, padded: np.ndarray, chosen: np.ndarray) -> torch.Tensor:
        windows = events.index_select(0, torch.from_numpy(padded.ravel()).to(events.device)).unflatten(
            0, padded.shape
        )
        return self(windows).flatten(0, 1).index_select(0, torch.from_numpy(chosen).to(events.device))
