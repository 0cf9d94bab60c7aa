"""The transactions of one partition of the join.

Each partition has a transactional id of its own. A new owner takes it before it reads the offsets. That
fences the old owner and aborts what it left open, at once and whatever it believes about the group.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from monolith_torch.data.kafka.client import CONNECT_SECONDS, connect_producer, explained
from monolith_torch.data.kafka.internals import close_producer
from monolith_torch.data.kafka.topic import Topic
from monolith_torch.streaming.joiner.topics.context import JoinContext
from monolith_torch.streaming.joiner.topics.offsets import fetch_progress, to_header, to_offsets
from monolith_torch.streaming.joiner.window import JoinOutput, JoinProgress

_COMMIT_SECONDS = 30


class TransactionalWriter:
    """`found` is the last progress that anyone committed. After any failure, close it and make another."""

    def __init__(self, context: JoinContext, number: int, consumer: Any) -> None:
        self._context = context
        self._number = number
        self._producer = connect_producer(
            context.output,
            context.options,
            transactional_id=f"{context.group}-{number}",
            max_block_ms=1000 * CONNECT_SECONDS,
        )
        try:
            with explained(context.output):
                self._producer.init_transactions()
                self.found = fetch_progress(context, number, consumer)
            self.commit(JoinOutput(), self.found)
        except BaseException:
            self.close()
            raise

    def commit(self, output: JoinOutput, progress: JoinProgress) -> None:
        """If this raises, the next writer's `found` tells whether the commit took place."""
        with explained(self._context.output):
            _within(_COMMIT_SECONDS, lambda: self._transact(output, progress))

    def close(self) -> None:
        close_producer(self._producer)

    def _transact(self, output: JoinOutput, progress: JoinProgress) -> None:
        producer, context = self._producer, self._context
        offsets = to_offsets(context, self._number, progress)
        producer.begin_transaction()
        # Among as many partitions, a request's key leads to this one again, and hashing it is slow.
        send = partial(
            producer.send, context.output.name, partition=self._number if context.is_aligned else None
        )
        sent = [send(example, id.encode()) for id, example in output.examples[:-1]]
        headers = [to_header(context, offsets)] if context.is_aligned else None
        sent += [send(example, id.encode(), headers) for id, example in output.examples[-1:]]
        if isinstance(context.dead_letters, Topic):
            # With no key, the client also adds partitions to the transaction that it then leaves empty.
            key = str(self._number).encode()
            sent += [producer.send(context.dead_letters.name, letter, key) for letter in output.dead_letters]
        producer.flush()
        # The commit itself does not always fail when a send has.
        for future in sent:
            future.get()
        producer.send_offsets_to_transaction(offsets, context.group)
        producer.commit_transaction()


def _within(seconds: float, call: Callable[[], object]) -> None:
    """The client waits for a transaction without end. A late call is left behind, and its producer closed."""
    result: Future[object] = Future()

    def run() -> None:
        try:
            result.set_result(call())
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    try:
        result.result(seconds)
    except TimeoutError:
        raise TimeoutError(f"a transaction took over {seconds} s") from None
