"""Where videos' files lie: a folder, or a bucket in S3. Every call blocks.

The ledger names a video's store by `identity`, so a gateway finds the videos of an earlier
`--videos` too. A folder is known by a random id that it keeps in a file, so that it can be moved,
and so that an empty folder at the same path, on another machine, is not taken for it.
"""

import logging
import secrets
import shutil
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import IO

from mutoscope import s3
from mutoscope.durability import make_durable
from mutoscope.errors import MutoscopeError
from mutoscope.protocol.urls import is_url

log = logging.getLogger(__name__)

PIECE_BYTES = 1 << 18
THREADS = 32
ID_FILE = ".id"
FAULTS = (OSError, MutoscopeError, *s3.FAULTS)


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()

    @property
    def identity(self) -> str:
        """Makes the folder if it is not there."""
        if not (marker := self.path / ID_FILE).exists():
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            (draft := marker.with_suffix(f".{(name := secrets.token_hex(8))}")).write_text(name)
            make_durable(draft)
            with suppress(FileExistsError):  # another gateway was first
                marker.hardlink_to(draft)
            draft.unlink()
        return f"{marker.read_text()} {self.path}"

    def has_id(self, wanted: str) -> bool:
        with suppress(FileNotFoundError):
            return (self.path / ID_FILE).read_text() == wanted
        return False

    def write(self, name: str, video: IO[bytes], media_type: str) -> None:
        with (self.path / name).open("wb") as file:
            shutil.copyfileobj(video, file)
        make_durable(self.path / name, self.path)

    def read(self, name: str, start: int, stop: int) -> Iterator[bytes]:
        with (self.path / name).open("rb") as file:
            yield from pieces_of(file, start, stop)

    def erase(self, name: str) -> None:
        (self.path / name).unlink(missing_ok=True)


class Bucket:
    def __init__(self, address: str) -> None:
        self._parts = s3.parse(address)
        self.identity = str(self._parts)
        self._client = s3.connect(
            self._parts, connect_timeout=3, read_timeout=10, retries={"max_attempts": 1},
            max_pool_connections=1000,
        )  # fmt: skip

    def write(self, name: str, video: IO[bytes], media_type: str) -> None:
        """In one request, which leaves no parts behind if it is cut short."""
        self._client.put_object(**self._object(name), Body=video, ContentType=media_type)

    def read(self, name: str, start: int, stop: int) -> Iterator[bytes]:
        """S3 hangs up on a reader who pauses, as a phone does, so this asks again for the rest."""
        while (first := start) < stop:
            try:
                answer = self._client.get_object(
                    **self._object(name), Range=f"bytes={start}-{stop - 1}"
                )
                with closing(answer["Body"]) as body:
                    for piece in body.iter_chunks(PIECE_BYTES):
                        start += len(piece)
                        yield piece
            except self._client.exceptions.NoSuchKey:
                raise FileNotFoundError(name) from None
            except s3.FAULTS:
                if start == first:
                    raise
            if start == first:
                return

    def erase(self, name: str) -> None:
        """A bucket with versioning only hides a deleted object, so then each version goes too."""
        bucket, key = (named := self._object(name)).values()
        if not self._client.delete_object(**named).get("DeleteMarker"):
            return
        try:
            listed = self._client.list_object_versions(Bucket=bucket, Prefix=key)
            for each in (*listed.get("Versions", ()), *listed.get("DeleteMarkers", ())):
                if each["Key"] == key:
                    self._client.delete_object(**named, VersionId=each["VersionId"])
        except self._client.exceptions.ClientError as error:
            if error.response["Error"]["Code"] != "AccessDenied":  # no later try would mend that
                raise
            log.error(
                "The bucket keeps the erased video %s. Allow s3:ListBucketVersions and "
                "s3:DeleteObjectVersion, or turn its versioning off.",
                key,
            )

    def _object(self, name: str) -> dict[str, str]:
        return {"Bucket": self._parts.bucket, "Key": f"{self._parts.key}/{name}".lstrip("/")}


class VideoStores:
    """`own` is the one that new videos go to."""

    def __init__(self, address: str | None) -> None:
        self.own: Folder | Bucket | None = None
        if address:
            self.own = Bucket(address) if is_url(address) else Folder(Path(address).expanduser())
        self._buckets = {self.own.identity: self.own} if self.own else {}

    def find(self, identity: str) -> Folder | Bucket:
        if is_url(identity):
            if identity not in self._buckets:
                self._buckets[identity] = Bucket(identity)
            return self._buckets[identity]
        wanted, _, path = identity.partition(" ")
        for folder in (self.own, Folder(Path(path))):
            if isinstance(folder, Folder) and folder.has_id(wanted):
                return folder
        raise MutoscopeError(
            f"Another gateway kept videos in {path}, and this one does not have that folder. Give "
            "them all one --videos that they share."
        )


def pieces_of(file: IO[bytes], start: int, stop: int) -> Iterator[bytes]:
    file.seek(start)
    while piece := file.read(min(PIECE_BYTES, stop - start)):
        start += len(piece)
        yield piece
