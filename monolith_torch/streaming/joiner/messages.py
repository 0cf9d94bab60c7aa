"""Parsing and validating the messages of the joiner's two inputs."""

from collections.abc import Sequence

from monolith_torch.data.kafka.records import MOST_ID_CHARACTERS, Record
from monolith_torch.streaming.events import MOST_RECORD_BYTES, TOO_LONG, Message, read_events
from monolith_torch.streaming.joiner.labeller import Observation
from monolith_torch.streaming.joiner.spec import JoinSpec

FEATURES, ACTIONS = 0, 1


def read_messages(
    spec: JoinSpec, side: int, messages: Sequence[Message], keyed: bool = False
) -> tuple[list[Record], list[float], dict[int, Observation], dict[int, str]]:
    """Their records and times, and by row what each action says and what is wrong with each bad one."""
    records, times, reasons = read_events([each.value for each in messages], "timestamp", spec.time_format)
    for row, (message, record) in enumerate(zip(messages, records, strict=True)):
        if row not in reasons and (reason := _fault(side, message, record, keyed)):
            reasons[row] = reason
    actions = {row: r for row, r in enumerate(records) if row not in reasons} if side == ACTIONS else {}
    observations, bad_values = spec.labeller.observe(actions, times)
    return records, times, observations, dict(sorted((reasons | bad_values).items()))


def _fault(side: int, message: Message, record: Record, keyed: bool) -> str | None:
    request_id = record.get("request_id")
    if type(request_id) not in (str, int) or not 0 < len(str(request_id)) <= MOST_ID_CHARACTERS:
        return f"it has no request_id that is an integer or text of up to {MOST_ID_CHARACTERS} characters"
    if keyed and message.key != str(request_id).encode():
        return "its key is not its request_id, as plain text"
    if side == ACTIONS and type(record.get("action")) is not str:
        return "it has no action that is text"
    if len(message.value) > MOST_RECORD_BYTES:
        return TOO_LONG
    return None
