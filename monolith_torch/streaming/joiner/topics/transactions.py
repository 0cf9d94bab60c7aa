"""The transactions of one partition of the join.

Each partition has a transactional id of its own. A new owner takes it before it reads the offsets. That
fences the old owner and aborts what it left open, at once and whatever it believes about the group.
"""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from monolith_torch.data.kafka.client import (
    CONNECT_SECONDS,
    BrokerError,
    TopicPartition,
    connect_producer,
    explained,
)
from monolith_torch.data.kafka.internals import abort_in, close_producer
from monolith_torch.data.kafka.topic import Topic
from monolith_torch.streaming.joiner.topics.context import JoinContext
from monolith_torch.streaming.joiner.topics.offsets import (
    UnstableOffsetsError,
    fetch_progress,
    progress_of_output,
    to_header,
    to_offsets,
)
from monolith_torch.streaming.joiner.window import JoinOutput, JoinProgress

logger = logging.getLogger(__name__)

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
                try:
                    self.found = fetch_progress(context, number, consumer)
                except UnstableOffsetsError:
                    self.found = self._end_hanging_transaction(consumer)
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

    def _end_hanging_transaction(self, consumer: Any) -> JoinProgress:
        """Fencing has ended all that the coordinator knows of, so a broker lost this one's markers.

        It may have lost only some. So aborting the offsets could double examples that were committed, and
        examples that hang would be committed with our next ones. A marker ends whatever its producer has
        open in a partition, and we have that producer's id: transactions of our own need no further right,
        touch nobody else's, and fail if we have been fenced.
        """
        context, number = self._context, self._number
        cause = f"an open transaction holds the offsets of group {context.group} for partition {number}"
        written = [TopicPartition(context.output.name, number)]
        if isinstance(letters := context.dead_letters, Topic):
            count = context.descriptions[letters].partitions
            written += [TopicPartition(letters.name, each) for each in range(count)]
        try:
            if not context.is_aligned:
                raise BrokerError(
                    f"{context.output} does not have the same number of partitions as the inputs"
                )
            with explained(context.output):
                _within(_COMMIT_SECONDS, lambda: abort_in(self._producer, written))
                # This ends the hanging offsets and replaces them in one step.
                self.commit(JoinOutput(), progress_of_output(context, number, consumer))
                found = fetch_progress(context, number, consumer)
        except BrokerError as error:
            raise BrokerError(
                f"{cause}, and the joiner cannot safely end it: {error}. Find it with kafka-transactions "
                "find-hanging, abort it in __consumer_offsets and in the output, and start again. Any of its "
                "examples that were committed are then written twice"
            ) from error
        logger.warning("%s: it was ended, and the join continues from its last example", cause)
        return found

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
