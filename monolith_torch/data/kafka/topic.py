"""`kafka://` URLs. Nothing here needs the Kafka client."""

import os
import re
from dataclasses import dataclass
from typing import Self

from monolith_torch.errors import InputError
from monolith_torch.io import Location

_SERVER = r"(?:[\w.-]+|\[[0-9A-Fa-f:.]+\])(?::\d{1,5})?"
_URL = re.compile(rf"kafka://({_SERVER}(?:,{_SERVER})*)/([\w.-]+)/?", re.ASCII)


def is_topic(url: Location) -> bool:
    return os.fspath(url).startswith("kafka://")


@dataclass(frozen=True)
class Topic:
    servers: tuple[str, ...]
    name: str

    @classmethod
    def parse(cls, url: Location) -> Self:
        """
        >>> Topic.parse("kafka://b:9092,a:9092/examples")
        Topic(servers=('a:9092', 'b:9092'), name='examples')
        """
        url = os.fspath(url)
        if match := _URL.fullmatch(url):
            return cls(tuple(sorted(match[1].split(","))), match[2])
        if "@" in url or "?" in url:
            # The URL is not repeated, since it may hold a password.
            raise InputError("a kafka:// URL takes no credentials or settings: give them under kafka.*")
        raise InputError(f"{url} is not a topic's URL, such as kafka://host:9092/examples")

    def key(self, partition: int) -> str:
        """How a position names one of this topic's partitions."""
        return f"{self.name}/{partition}"

    def __str__(self) -> str:
        return f"kafka://{','.join(self.servers)}/{self.name}"
