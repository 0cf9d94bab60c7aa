"""A run's TensorBoard events.

Not through `SummaryWriter`, which cannot use our file systems, and blocks for ever after a failed write.
"""

import logging
import struct
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from monolith_torch.checkpoint.run_folder import RunFolder
from monolith_torch.errors import StorageError
from monolith_torch.training.callbacks.callback import Callback, Stage

if TYPE_CHECKING:
    from monolith_torch.training.trainer import Trainer

logger = logging.getLogger(__name__)

# A remote file is uploaded whole each time, so a new one is begun at this size.
_FILE_BYTES = 256 << 10


class EventLog(Callback):
    _content: bytes

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._is_failing = False
        self._begin_file()

    def on_start(self, trainer: "Trainer", stage: Stage) -> None:
        self._begin_file()

    def on_metrics(self, trainer: "Trainer", figures: Mapping[str, float]) -> None:
        from tensorboardX.summary import scalar

        self._content = self._content or _record(file_version="brain.Event:2")
        for name, value in figures.items():
            self._content += _record(step=trainer.step, summary=scalar(name, value))
        if self._folder.root.is_local:
            self._append()
        else:
            self._folder.write(self._name, self._content)
        if len(self._content) >= _FILE_BYTES and not self._is_failing:
            self._begin_file()

    def _begin_file(self) -> None:
        # TensorBoard reads the files in the order of their names.
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        self._name = f"tensorboard/events.out.tfevents.{seconds}.{nanoseconds:09}"
        self._content = b""

    def _append(self) -> None:
        """TensorBoard keeps a local file open, and would not notice one that replaced it."""
        try:
            with (self._folder.home / self._name).append() as file:
                file.write(self._content[file.tell() :])
        except StorageError as error:
            if not self._is_failing:
                logger.warning("%s. Training continues, and it will be tried again.", str(error))
            self._is_failing = True
        else:
            self._is_failing = False


def _record(**fields: Any) -> bytes:
    """An event as a TFRecord: its length and its bytes, each with a checksum."""
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.record_writer import masked_crc32c

    event = Event(wall_time=time.time(), **fields).SerializeToString()
    parts = (struct.pack("<Q", len(event)), event)
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in parts)
