"""The settings of a model server."""

import re
from dataclasses import dataclass, field
from typing import Any

from monolith_torch.errors import InputError


@dataclass
class ServerOptions:
    """The settings of a model server. Exactly one of `run_dir` and `shards` must be given.

    Args:
        run_dir: The folder or URL of the run to serve. It may be finished, training or not yet started.
        host: The address to listen on.
        port: The port to listen on, or 0 for any free port.
        model_name: The model's name in the routes, as in `/v1/models/NAME:predict`.
        token: A bearer token that requests for predictions, metadata and metrics must send.
        feature_log: A topic or JSON Lines file that receives every scored row that has a `request_id`.
        trust: Whether to import the code that the run names, which a model class of your own needs.
        poll_every: How often to check the run for a new version, in seconds or as a time such as `1s`.
        max_body_mb: The largest request body, in MB.
        max_batch: The most rows in one request.
        index: How a retrieval model's catalogue is searched: `exact` or `approximate`.
        ranker: The folder or URL of a ranking model's run, which reorders the retrieved candidates.
        ranker_label: The ranker's label to sort by, if it has several.
        candidates: How many items are retrieved for the ranker, for each query.
        version: A fixed version to serve. By default the server follows the run.
        shards: The `host:port` addresses of the serving shards that hold the model, in place of `run_dir`.
        kafka: Settings for the kafka-python client of the feature log, such as `security_protocol`.
    """

    run_dir: str | None = None
    host: str = "127.0.0.1"
    port: int = 8080
    model_name: str = "monolith"
    token: str | None = None
    feature_log: str | None = None
    trust: bool = False
    poll_every: Any = 0.2
    max_body_mb: float = 8
    max_batch: int = 10_000
    index: str = "exact"
    ranker: str | None = None
    ranker_label: str | None = None
    candidates: int = 100
    version: int | None = None
    shards: list[str] = field(default_factory=list)
    kafka: dict[str, Any] = field(default_factory=dict)

    @property
    def url_host(self) -> str:
        """As in a URL, where an IPv6 address stands in brackets."""
        return f"[{self.host}]" if ":" in self.host else self.host

    def check(self) -> None:
        if bool(self.run_dir) == bool(self.shards):
            raise InputError("serve needs run_dir=... or, in front of serving shards, shards=[...]; not both")
        if self.shards and self.version is not None:
            raise InputError(
                "version belongs to the serving shards: the server in front serves the version that they "
                "have loaded"
            )
        if self.shards and (self.ranker or self.index != "exact"):
            raise InputError("ranker and index are for recommending, which needs a run_dir and not shards")
        if not self.host or not 0 <= self.port < 2**16:
            raise InputError(f"host={self.host} port={self.port} must be a host, and a port up to 65535")
        # It becomes part of the routes, where other characters have meanings of their own.
        if not re.fullmatch(r"\w[\w.-]*", self.model_name):
            raise InputError(
                f"model_name={self.model_name!r} must be letters, digits and _, with . or - after the first"
            )
        if self.token is not None and not re.fullmatch(r"[!-~]+", self.token):
            raise InputError("token must be printable ASCII without spaces, and not empty")
        for address in self.shards:
            if not re.fullmatch(r"[^/\s]+:\d{1,5}", address):
                raise InputError(f"shards has {address!r}, which is not host:port")
