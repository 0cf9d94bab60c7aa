"""Creating the topics that a loop needs."""

import uuid
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager

from kafka import KafkaAdminClient

from monolith_torch.data.kafka.client import connect_admin, explained
from monolith_torch.data.kafka.topic import Topic

_BROKERS_DEFAULT = -1


def create_topics(
    address: str, *names: str, partitions: int = 1, configs: Mapping[str, str] | None = None
) -> list[str]:
    """Create those of the topics that are missing, and return the URL of each."""
    layout = {"num_partitions": partitions, "replication_factor": _BROKERS_DEFAULT, "configs": configs or {}}
    with closing(KafkaAdminClient(bootstrap_servers=address)) as admin:
        if missing := set(names) - set(admin.list_topics()):
            admin.create_topics(dict.fromkeys(missing, layout), wait_for_metadata=True)
    return [f"kafka://{address}/{name}" for name in names]


@contextmanager
def temporary_topics(address: str, *kinds: str, configs: Mapping[str, str]) -> Iterator[list[str]]:
    """The URLs of new topics, which are deleted at the end. Their names are unique on a shared broker."""
    prefix = f"monolith-live-{uuid.uuid4().hex[:8]}"
    names = [f"{prefix}-{kind}" for kind in kinds]
    first = Topic.parse(f"kafka://{address}/{names[0]}")
    connect_admin(first, None).close()  # its error says why a broker cannot be reached
    with explained(first):
        urls = create_topics(address, *names, configs=configs)
    try:
        yield urls
    finally:
        with closing(connect_admin(first, None)) as admin, explained(first):
            admin.delete_topics(names)
