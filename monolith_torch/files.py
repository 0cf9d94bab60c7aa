"""Paths and URLs, local or remote, through fsspec."""

import os

import fsspec

from monolith_torch.errors import InputError
from monolith_torch.extras import needs_extra

Location = str | os.PathLike[str]

_EXTRAS = {"hdfs": "hdfs", "webhdfs": "hdfs", "s3": "s3"}
# A forked child empties fsspec's cache, and freeing a native HDFS client there waits for ever on its threads.
_never_freed: set[fsspec.AbstractFileSystem] = set()


def locate(url: Location) -> tuple[fsspec.AbstractFileSystem, str]:
    """The file system of `url`, and the path within it."""
    url = os.fspath(url)
    protocol, _ = fsspec.core.split_protocol(url)
    if protocol is None:
        # Not through `url_to_fs`, which reads "::" in a file's name as a chain of URLs.
        return fsspec.filesystem("file"), os.path.abspath(os.path.expanduser(url))
    try:
        if protocol not in _EXTRAS:
            return fsspec.core.url_to_fs(url)
        with needs_extra(_EXTRAS[protocol]):
            if protocol == "hdfs":
                # fsspec's default for hdfs:// needs a JVM and Hadoop's libraries; this one needs neither.
                from hdfs_native.fsspec import HdfsFileSystem

                fsspec.register_implementation("hdfs", HdfsFileSystem, clobber=True)
            filesystem, path = fsspec.core.url_to_fs(url)
            _never_freed.add(filesystem)
            return filesystem, path
    except ValueError as error:
        raise InputError(f"{url}: {error}") from error
