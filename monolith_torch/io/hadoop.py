"""HDFS, by its own protocol and over HTTP. Neither needs Java."""

import re
from contextlib import suppress
from typing import IO, Any

import requests
from fsspec.caching import BaseCache
from fsspec.implementations.webhdfs import WebHDFS
from hdfs_native.fsspec import HdfsFileSystem

from monolith_torch.io.backends import Backend

_TIMEOUT_SECONDS = 60
_CONNECTIONS = 32
# Left alone, the client tries for three minutes in silence. This is enough to find the active NameNode.
_QUICK_FAILOVER: dict[str, Any] = {
    "dfs.client.failover.max.attempts": "5",
    "dfs.client.failover.sleep.max.millis": "200",
}

# A forked child empties fsspec's cache, and freeing a native client there waits for ever on its threads.
_never_freed: set[HdfsFileSystem] = set()


class _Hadoop(Backend):
    def remove_tree(self, path: str) -> None:
        self.filesystem.rm(path, recursive=True)


class Hdfs(_Hadoop):
    def __init__(self, server: str) -> None:
        super().__init__(_NativeClient(**_NativeClient._get_kwargs_from_urls(server), **_QUICK_FAILOVER))
        _never_freed.add(self.filesystem)

    def settled_size(self, path: str) -> int:
        # A broken write leaves the file open, and its last block uncounted.
        if not self.filesystem.client.recover_lease(path):
            raise ConnectionError("an earlier write has yet to be closed")
        return super().settled_size(path)

    def _replace(self, draft: str, path: str) -> None:
        self.filesystem.mv(draft, path, overwrite=True)


class WebHdfs(_Hadoop):
    def __init__(self, server: str) -> None:
        super().__init__(_WebClient(**_WebClient._get_kwargs_from_urls(server)))

    def open(self, path: str) -> IO[bytes]:
        file = self.filesystem.open(path, "rb")
        file.cache = BaseCache(file.blocksize, file.cache.fetcher, file.size)  # no reading ahead
        return file

    def _extend(self, path: str, content: bytes) -> None:
        self.filesystem.extend(path, content)


class _NativeClient(HdfsFileSystem):
    @classmethod
    def _strip_protocol(cls, path: str) -> str:
        """The original ends a name at "?" or "#", and so would use another file."""
        return re.sub(r"^hdfs://[^/]*", "", path) or "/"


class _WebClient(WebHDFS):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        for scheme in ("http://", "https://"):
            self.session.mount(scheme, _CheckedAdapter(pool_maxsize=_CONNECTIONS))

    def extend(self, path: str, content: bytes) -> None:
        """fsspec's mode "ab" forgets the DataNode's address, and fails."""
        location = self._call("APPEND", "post", path, redirect=False).headers["Location"]
        self.session.post(location, content, headers={"content-type": "application/octet-stream"})


class _CheckedAdapter(requests.adapters.HTTPAdapter):
    """fsspec waits for ever, drops the reason for a DataNode's refusal, and reads that refusal as data."""

    def send(self, request: requests.PreparedRequest, *arguments: Any, **options: Any) -> requests.Response:
        options["timeout"] = _TIMEOUT_SECONDS
        reply = super().send(request, *arguments, **options)
        # 401 is a step of logging in with Kerberos.
        if reply.status_code >= 400 and (reply.status_code != 401 or "Authorization" in request.headers):
            with suppress(ValueError, KeyError, TypeError):
                fault = reply.json()["RemoteException"]
                kind = FileNotFoundError if fault["exception"] == "FileNotFoundException" else RuntimeError
                raise kind(f"{fault['exception']}: {fault['message']}")
            reply.raise_for_status()
        return reply
