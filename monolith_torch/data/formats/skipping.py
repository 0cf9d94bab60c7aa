"""`skip_bad_rows`: when to suggest it, and counting the rows that it skips."""

import logging

logger = logging.getLogger(__name__)

SKIP_ADVICE = "data.skip_bad_rows=true skips such rows"


def are_skippable(bad: int, rows: int) -> bool:
    """Whether to suggest skipping. With more bad rows, a wrong parsing option is the likelier cause."""
    return bad < rows and bad <= max(2, rows // 100)


class SkippedRows:
    """Counts the rows that `skip_bad_rows` skipped, so that all the files get one line in the log."""

    def __init__(self) -> None:
        self.count, self.first = 0, ""

    def add(self, count: int, reason: str) -> None:
        self.count, self.first = self.count + count, self.first or reason

    def __str__(self) -> str:
        return f"Skipped {self.count:,} bad row{'s' * (self.count > 1)}. The first: {self.first}"

    def report(self) -> None:
        if self.count:
            logger.warning("%s", self)
