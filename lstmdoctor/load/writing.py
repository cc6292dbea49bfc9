"""Writes a file so that it appears whole or not at all."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from lstmdoctor.errors import InputError


@contextmanager
def writing(path: Path, as_private_as: Path | None = None) -> Iterator[BinaryIO]:
    try:
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".lstmdoctor-") as folder:
            draft = Path(folder, "draft")
            with draft.open("wb") as stream:
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
            if as_private_as:
                draft.chmod(draft.stat().st_mode & (as_private_as.stat().st_mode | 0o600))
            draft.replace(path)
    except (OSError, RuntimeError) as error:  # torch reports a full disk as the latter
        raise InputError(f"cannot write {path}: {getattr(error, 'strerror', None) or error}") from error
