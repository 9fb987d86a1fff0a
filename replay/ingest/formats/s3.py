"""Reads objects in S3 through `pyarrow.fs`, behind the interface of `Path`."""

import errno
import os
import re
import stat
from collections.abc import Iterator
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Self

import pyarrow as pa
import pyarrow.fs as arrow_fs

from bidreplay.engine.errors import InputError

_SCHEME_PATTERN = re.compile(r"s3a?:/+")
_URL_PATTERN = re.compile(r"[a-z][a-z0-9+]+://")
_SCHEME = "s3://"
_CONNECT_TIMEOUT_SECONDS = 5


class S3Path(Path):
    """An object or a key prefix. Only the methods that reading a log needs are implemented."""

    def __str__(self) -> str:
        return _SCHEME_PATTERN.sub(_SCHEME, super().__str__(), count=1)

    def exists(self, *, follow_symlinks: bool = True) -> bool:
        return self.is_file() or self.is_dir()

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return bool(self._file_info.type == arrow_fs.FileType.File)

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return bool(self._file_info.type == arrow_fs.FileType.Directory)

    def resolve(self, strict: bool = False) -> Self:
        return self

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        if not self.is_file():
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self))
        times = {"st_mtime_ns": self._file_info.mtime_ns}
        return os.stat_result((stat.S_IFREG, 0, 0, 1, 0, 0, self._file_info.size, 0, 0, 0), times)

    def iterdir(self) -> Iterator[Self]:  # type: ignore[override]
        for file_info in self._request_file_info(arrow_fs.FileSelector(self._key)):
            child = self / file_info.base_name
            child._file_info = file_info
            yield child

    def open(self, *args: Any, **kwargs: Any) -> Any:
        """Open the object for binary reading."""
        return self._filesystem.open_input_file(self._key)

    @property
    def _key(self) -> str:
        """The bucket and the key."""
        return "/".join(self.parts[1:])

    @property
    def _filesystem(self) -> arrow_fs.FileSystem:
        region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
        endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
        return _connect(self.parts[1], region, endpoint)

    @cached_property
    def _file_info(self) -> arrow_fs.FileInfo:
        return self._request_file_info(self._key) if self._key else arrow_fs.FileInfo("", arrow_fs.FileType.NotFound)

    def _request_file_info(self, selector: str | arrow_fs.FileSelector) -> Any:
        try:
            return self._filesystem.get_file_info(selector)
        except (OSError, pa.ArrowException) as error:
            raise InputError(
                f"{self} cannot be read: {str(error).rstrip('.')}. Check the AWS credentials, AWS_REGION, and for a "
                "store other than Amazon's, AWS_ENDPOINT_URL."
            ) from None


def parse_location(location: str | os.PathLike[str]) -> Path:
    """Return an `S3Path` for an s3:// URL, and a local path for anything else."""
    text = os.fspath(location)
    if match := _SCHEME_PATTERN.match(text):
        return S3Path(_SCHEME + text[match.end() :])
    if _URL_PATTERN.match(text):
        raise InputError(f"{text} is a URL, and only s3:// URLs are supported. Download the log, and give its path.")
    return Path(text)


def open_binary(path: Path) -> pa.NativeFile:
    """Open a local file or an S3 object for random access."""
    return path.open() if isinstance(path, S3Path) else pa.OSFile(os.fsencode(path))


@cache
def _connect(bucket: str, region: str | None, endpoint: str | None) -> arrow_fs.FileSystem:
    if region is None and endpoint is None:
        region = arrow_fs.resolve_s3_region(bucket)
    return arrow_fs.S3FileSystem(region=region, endpoint_override=endpoint, connect_timeout=_CONNECT_TIMEOUT_SECONDS)
