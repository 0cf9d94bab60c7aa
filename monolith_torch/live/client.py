"""A model server's client, on one kept connection."""

from collections.abc import Mapping
from http.client import HTTPConnection, HTTPException
from typing import Any

import numpy as np
import orjson
from prometheus_client.parser import text_string_to_metric_families


class Client:
    """Whatever goes wrong is an `OSError`, and the next call connects again."""

    def __init__(self, host: str, port: int) -> None:
        self._connection = HTTPConnection(host, port, timeout=30)

    def predict(self, inputs: Mapping[str, Any]) -> np.ndarray:
        body = orjson.dumps({"inputs": inputs}, option=orjson.OPT_SERIALIZE_NUMPY)
        answer = orjson.loads(self._ask("POST", "/v1/models/monolith:predict", body))
        return np.array(answer["outputs"], np.float32)

    def is_ready(self) -> bool:
        try:
            return bool(self._ask("GET", "/healthz"))
        except OSError:
            return False

    def metrics(self) -> dict[str, float]:
        """Those without labels."""
        families = text_string_to_metric_families(self._ask("GET", "/metrics").decode())
        return {each.name: each.value for family in families for each in family.samples if not each.labels}

    def close(self) -> None:
        self._connection.close()

    def _ask(self, method: str, path: str, body: bytes | None = None) -> bytes:
        try:
            self._connection.request(method, path, body)
            response = self._connection.getresponse()
            content = response.read()
        except (OSError, HTTPException) as error:
            self.close()
            raise ConnectionError(f"{path}: {error}") from error
        if response.status != 200:
            raise OSError(f"{path}: {response.status} {content.decode()}")
        return content
