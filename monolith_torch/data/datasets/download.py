"""Fetching a public archive into the user's cache."""

import http.client
import os
import shutil
import urllib.request
import zipfile
import zlib
from pathlib import Path
from typing import IO

from tqdm.auto import tqdm

from monolith_torch.errors import InputError
from monolith_torch.io import StoragePath, temporary_file


def cached_zip(url: str) -> Path:
    """The local copy of a zip archive. It takes its name only once every member has passed its checksum."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "monolith_torch"
    path = folder / url.rpartition("/")[2]
    if path.exists():
        return path
    try:
        with temporary_file() as file:
            _fetch(url, file, path.name)
            with zipfile.ZipFile(file) as archive:
                if damaged := archive.testzip():
                    raise zipfile.BadZipFile(f"{damaged} is damaged")
            StoragePath(path).upload(file)
    except (OSError, http.client.HTTPException, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"could not download {url} ({error}): fetch it yourself and pass its path"
        ) from error
    return path


def _fetch(url: str, file: IO[bytes], name: str) -> None:
    with (
        urllib.request.urlopen(url, timeout=30) as response,
        tqdm.wrapattr(response, "read", total=response.length, desc=name, disable=None) as counted,
    ):
        shutil.copyfileobj(counted, file)
