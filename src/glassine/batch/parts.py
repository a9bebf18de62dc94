"""The folder that a job writes. A part appears whole or not at all, so the parts are the record of what is done."""

from __future__ import annotations

import json
import os
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from glassine.errors import OptionError

# Readers of Parquet folders pass over names that begin with "_" or ".".
_MANIFEST, _REJECTED, _DRAFT = "_job.json", "_rejected", ".glassine-draft-"


@dataclass(frozen=True)
class Parts:
    """A folder of results."""

    folder: Path

    @property
    def rejected(self) -> Path:
        """The folder of the rows that were set aside."""
        return self.folder / _REJECTED

    def claim(self, job: Mapping[str, Any], unrecorded: Mapping[str, Any]) -> None:
        """Record the job in the folder, or check that it is the one recorded. Refuse a folder with other files.

        `unrecorded` gives the values to assume for keys that an older record lacks.
        """
        manifest, job = self.folder / _MANIFEST, json.loads(json.dumps(job, default=repr))
        if (recorded := self.recorded()) is not None:
            before = dict(unrecorded) | recorded
            if changed := [key for key in job if key not in before or before[key] != job[key]]:
                raise OptionError(
                    f"{self.folder} holds the results of a job that differs in its {', '.join(changed)}\n"
                    "hint: write to another folder, or delete this one"
                )
        elif self.folder.exists() and (
            not self.folder.is_dir() or any(not file.name.startswith(_DRAFT) for file in self.folder.iterdir())
        ):
            raise OptionError(f"cannot write the results to {self.folder}: it exists, and is not an empty folder")
        else:
            self._replace(manifest, lambda file: file.write(json.dumps(job, indent=2).encode()))

    def recorded(self) -> dict[str, Any] | None:
        """Return the record of the folder's job, which is empty if it is damaged, or `None` if there is none."""
        try:
            return dict(json.loads((self.folder / _MANIFEST).read_bytes())) if self.is_claimed() else None
        except (OSError, ValueError, TypeError):
            return {}

    def is_claimed(self) -> bool:
        """Say whether this process sees the folder of a job."""
        return (self.folder / _MANIFEST).is_file()

    def count(self, index: int) -> int | None:
        """Return the rows of a part, or `None` if it is yet to be written."""
        try:
            return pq.read_metadata(self.folder / _name(index)).num_rows
        except (OSError, pa.ArrowException):
            return None

    def write(self, index: int, good: pa.Table, bad: pa.Table) -> None:
        """Write a part. Writing it again, as after a kill, replaces it."""
        if len(bad):
            self._replace(self.rejected / _name(index), lambda file: pq.write_table(bad, file))
        else:
            (self.rejected / _name(index)).unlink(missing_ok=True)
        # Building a dictionary of floats takes longer than all else, and never pays.
        self._replace(self.folder / _name(index), lambda file: pq.write_table(good, file, use_dictionary=False))

    def first_rejected(self, column: str) -> Any:
        """Return a cell of the first row that was set aside."""
        first = min(self.rejected.glob("part-*.parquet"), default=None)  # the user may have deleted them
        return first and pq.ParquetFile(first).read([column])[column][0].as_py()

    def sweep(self) -> None:
        """Delete the temporary files that killed writers left."""
        for draft in self.folder.glob(f"{_DRAFT}*"):
            draft.unlink(missing_ok=True)

    def _replace(self, path: Path, write: Callable[[BinaryIO], object]) -> None:
        draft = self.folder / f"{_DRAFT}{uuid.uuid4().hex}"
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                with draft.open("xb") as file:
                    write(file)
                    file.flush()
                    os.fsync(file.fileno())
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)
        except OSError as error:
            raise OptionError(f"cannot write {path}: {error.strerror or error}") from error
        except pa.ArrowNotImplementedError as error:
            raise OptionError(
                f"Parquet cannot hold a carried column: {error}\nhint: name others with --keep"
            ) from error


def _name(index: int) -> str:
    return f"part-{index:08}.parquet"
