"""How large a request and its answer may be."""

from dataclasses import dataclass

from monolith_torch.errors import InputError

_BUFFERED_BODIES, _LEAST_BUFFERED_BYTES = 8, 64 << 20
_MOST_NUMBERS_A_ROW, _MOST_RESULTS_A_ROW = 1000, 100  # in an answer of max_batch rows


class TooLargeError(InputError):
    """A request is past a limit."""


@dataclass(frozen=True)
class RequestLimits:
    body_bytes: int
    batch: int

    def __post_init__(self) -> None:
        if self.body_bytes < 1 or self.batch < 1:
            raise InputError("max_body_mb and max_batch must be above 0")

    @property
    def buffered_bytes(self) -> int:
        """For requests that are still arriving, and as much again for those that wait to be scored."""
        return max(_BUFFERED_BODIES * self.body_bytes, _LEAST_BUFFERED_BYTES)

    def check_body(self, size: int) -> None:
        if size > self.body_bytes:
            raise TooLargeError(f"the body is over the limit of {self.body_bytes:,} bytes (max_body_mb)")

    def check_rows(self, rows: int, where: str) -> None:
        if rows > self.batch:
            raise TooLargeError(f"{where} has {rows:,} rows, over the limit of {self.batch:,} (max_batch)")

    def check_results(self, rows: int, k: int, candidates: int) -> None:
        if rows > 1 and rows * candidates > (most := _MOST_RESULTS_A_ROW * self.batch):
            what = f"k={k}" if candidates == k else f"{candidates} candidates"
            raise TooLargeError(
                f"{rows:,} queries of {what} come to {rows * candidates:,} items, over the limit of {most:,} "
                f"({_MOST_RESULTS_A_ROW} times max_batch)"
            )

    def check_answer(self, rows: int, width: int) -> None:
        if rows > 1 and rows * width > (most := _MOST_NUMBERS_A_ROW * self.batch):
            raise TooLargeError(
                f"the answer would have {rows * width:,} numbers, over the limit of {most:,} "
                f"({_MOST_NUMBERS_A_ROW:,} times max_batch)"
            )
