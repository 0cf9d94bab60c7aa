"""Any number of ids for each example."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Bags:
    """The ids of one feature for a batch. Example `i` has `ids[offsets[i] : offsets[i + 1]]`.

    A missing value is an empty bag:

        examples   7    (missing)    3, 4
        ids        [7, 3, 4]
        offsets    [0, 1, 1, 3]

    `weights`, one for each id, scale the vectors before they are summed. A sequence has `positions`: how far
    each id stands from the end. Empty items count, so "3||4" has the positions [2, 0].
    """

    ids: torch.Tensor
    offsets: torch.Tensor
    weights: torch.Tensor | None = None
    positions: torch.Tensor | None = None

    def __len__(self) -> int:
        return len(self.offsets) - 1
