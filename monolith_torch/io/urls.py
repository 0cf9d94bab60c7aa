"""From a path or a URL to its back end."""

import os

import fsspec

from monolith_torch.errors import InputError, MissingExtraError
from monolith_torch.extras import needs_extra
from monolith_torch.io.backends import S3, Backend, Local, ObjectStore

_S3_SCHEMES = ("s3", "s3a", "s3n")
_OBJECT_STORES = ("gs", "gcs", "abfs", "abfss", "az", "memory")


def resolve(url: str) -> tuple[Backend, str]:
    """The back end of `url`, and the path within it. Nothing is contacted yet."""
    scheme, rest = fsspec.core.split_protocol(url)
    if scheme in (None, "file", "local"):
        # Not through `url_to_fs`, which reads "::" in a file's name as a chain of URLs.
        return Local(fsspec.filesystem("file")), os.path.abspath(os.path.expanduser(rest))
    try:
        return _remote(url, scheme, rest)
    except (MissingExtraError, InputError):
        raise
    except ImportError as error:
        raise MissingExtraError(f"{scheme}:// needs a package that is not installed: {error}") from error
    except (ValueError, RuntimeError) as error:
        raise InputError(f"{url}: {error}") from error


def _remote(url: str, scheme: str, rest: str) -> tuple[Backend, str]:
    authority, _, path = rest.partition("/")
    if scheme in _S3_SCHEMES:
        if not authority:
            raise InputError(f"{url} names no bucket")
        with needs_extra("s3", f"{scheme}://"):
            filesystem = fsspec.filesystem("s3", use_listings_cache=False)
        # botocore below it and we above it both try again.
        filesystem.retries = 1
        return S3(filesystem), rest.rstrip("/")
    if scheme in ("hdfs", "webhdfs"):
        with needs_extra("hdfs", f"{scheme}://"):
            from monolith_torch.io.hadoop import Hdfs, WebHdfs
        return (Hdfs if scheme == "hdfs" else WebHdfs)(f"{scheme}://{authority}"), f"/{path.strip('/')}"
    filesystem, path = fsspec.core.url_to_fs(url)
    return (ObjectStore if scheme in _OBJECT_STORES else Backend)(filesystem), path
