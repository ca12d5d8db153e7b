"""What a command's IMAGES holds, and its records: one for each image, or for each person.

Names alone decide what is a record and in which order records come. No image is decoded here.
"""

import collections
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from _dp_io import messages, record_ids
from _dp_io.tables import file_types as table_types
from tta_jax._images import discovery, file_types, stored
from tta_jax._images.archives import listing
from tta_jax._images.archives.members import Member
from tta_jax._images.path_table import PathTable
from tta_jax._images.stored import StoredImage

_BY_FOLDER = "folder"
_TABLE_ENDINGS = [ending for ending in table_types.READERS if ending != ".npy"]  # an array holds no paths


class Record(NamedTuple):
    """What the guarantee protects, and what fills one slot of a batch: an image, or a person's images."""

    id: str  # public, and made from names alone
    paths: Sequence[StoredImage]
    admitted: bool = True  # otherwise it keeps its slot and is predicted, but nothing is learned from it


class ImageSet:
    """The same input gives the same `files` and `records`, in the same order, on every run."""

    def __init__(self, source: Path, files: Sequence[StoredImage], group_by: str | None) -> None:
        file_types.require_extras(file.name for file in files)
        self.source, self.files, self._group_by = source, files, group_by

    @property
    def id_column(self) -> str | None:
        """The table's column that names people, if one does."""
        return None if self._group_by == _BY_FOLDER else self._group_by

    @functools.cached_property
    def records(self) -> list[Record]:
        """Sorted by their files' names. Raises if the names show that a file could count twice."""
        return self._records()

    def class_names(self) -> list[str]:
        """What each file's class is called."""
        return self._first_folders("has no class: put each image in a folder named after its class")

    def _records(self) -> list[Record]:
        if self._group_by is None:
            files = sorted(self.files, key=stored.by_name)
            return [Record(record_ids.canonical(file.name), [file]) for file in files]
        people = collections.defaultdict(list)
        owned = zip(self.files, self._people(), strict=True)
        for file, person in sorted(owned, key=lambda pair: stored.by_name(pair[0])):
            people[person].append(file)
        return [Record(*person) for person in people.items()]

    def _people(self) -> list[str]:
        """Each file's person. Folders whose names only look different are one person."""
        folders = self._first_folders(
            "belongs to nobody; with --group-by folder, move it into its person's folder"
        )
        return list(map(functools.cache(record_ids.canonical), folders))

    def _first_folders(self, problem: str) -> list[str]:
        if loose := next((file for file in self.files if "/" not in file.inner_path), None):
            raise ValueError(f"{loose} {problem}")
        return [file.inner_path.partition("/")[0] for file in self.files]


class _Archived(ImageSet):
    """Names inside archives can be read in several ways, so the operator is told how they were."""

    def _records(self) -> list[Record]:
        if self._group_by is None:
            counts = collections.Counter(file.inner_path for file in self.files)
            if shared := [path for path, count in counts.items() if count > 1]:
                messages.warn(
                    f"{len(shared)} names, such as {shared[0]!r}, are in more than one archive, and count as "
                    "a separate record in each"
                )
        return super()._records()

    def _people(self) -> list[str]:
        people = super()._people()
        if len(distinct := set(people)) > 1 and self.files[0].name != self.files[0].inner_path:
            messages.warn(
                f"the people are the {len(distinct)} first-level folders inside the archives, such as "
                f"{people[0]!r}; if those are not people, the guarantee is not for people either"
            )
        return people

    def _first_folders(self, problem: str) -> list[str]:
        folders = super()._first_folders(problem)
        if len(set(folders)) == 1 and all(file.inner_path.count("/") > 1 for file in self.files):
            archive = self.source / "*.tar" if self.source.is_dir() else self.source
            messages.warn(
                f"every image is in the folder {folders[0]!r}, which counts as one person or class; if its "
                f"subfolders should, give a path into the archive, such as '{archive / folders[0]}'"
            )
        return folders


class _Listed(ImageSet):
    """The files of a table, which can name one file in many ways."""

    def __init__(
        self, source: Path, table: PathTable, label_column: str | None, group_by: str | None
    ) -> None:
        super().__init__(source, table.files, group_by)
        self._table, self._label_column = table, "label" if label_column is None else label_column

    def class_names(self) -> list[str]:
        return self._table.labels(self._label_column)

    def _records(self) -> list[Record]:
        self._table.require_whole_rows()
        records = super()._records()
        # Refused and not merged: some tools link files of equal content, which must not decide the slots.
        first: dict[tuple[int, int], tuple[Record, StoredImage]] = {}
        for record in records:
            for file in record.paths:
                if identity := stored.identity(self.source.parent / file.name):
                    owner, other = first.setdefault(identity, (record, file))
                    if owner is not record:
                        raise ValueError(
                            f"{self.source} lists one file as both {other.name!r} and {file.name!r}, so it "
                            "would count in two records; remove one of the rows"
                        )
        return records

    def _people(self) -> list[str]:
        if self.id_column is not None:
            return self._table.people(self.id_column)
        for file in self.files:
            if file.name.startswith("../") or Path(file.name).is_absolute():
                raise ValueError(
                    f"{file.name!r} is outside the folder of {self.source}, so it has no first-level folder "
                    "there; give --group-by the column that names each person"
                )
        people = super()._people()
        if self._table.has(_BY_FOLDER) and self._table.ids(_BY_FOLDER) != people:
            raise ValueError(
                f"--group-by folder means each path's first folder, but {self.source} has a column 'folder' "
                "that says otherwise; rename that column, and give its new name if it names the people"
            )
        if len(set(people)) == 1:
            messages.warn(
                f"every path in {self.source} starts with {people[0]!r}, which counts as one person"
            )
        return people


def open_images(
    images: str | Path,
    *,
    path_column: str | None = None,
    label_column: str | None = None,
    group_by: str | None = None,
    quoting: str | None = None,
) -> ImageSet:
    """Lists a folder, a table of paths, or archives. The keywords are the commands' options."""
    source = Path(images)
    is_folder = source.is_dir()
    if not is_folder and source.suffix.lower() in _TABLE_ENDINGS:
        return _Listed(
            source, PathTable(source, path_column=path_column, quoting=quoting), label_column, group_by
        )
    archives = [] if is_folder else listing.named_by(source)
    if not (is_folder or archives):
        raise FileNotFoundError(
            f"{source} is not a folder of images, a table ({', '.join(_TABLE_ENDINGS)}), "
            "or an archive (.zip, .tar, .tar.gz, .tar.bz2, .tar.xz)"
            if source.exists()
            else f"{source} does not exist"
        )
    if (path_column, label_column, quoting) != (None, None, None):
        raise ValueError(f"--path-column, --label-column and --quoting are for a table, and {source} is none")
    if group_by not in (None, _BY_FOLDER):
        raise ValueError(f"--group-by takes only `folder` unless IMAGES is a table; got {group_by!r}")
    files = discovery.find(source) if is_folder else listing.images(source, archives)
    kind = _Archived if isinstance(files[0], Member) else ImageSet
    return kind(source, sorted(files, key=stored.by_name), group_by)
