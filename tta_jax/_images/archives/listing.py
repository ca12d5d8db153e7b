"""Which archives IMAGES names, and the images in them."""

import collections
from collections.abc import Mapping
from pathlib import Path

from tta_jax._images import file_types, stored
from tta_jax._images.archives import limits, tars, zips
from tta_jax._images.archives.members import Archive, Member


def named_by(source: Path) -> list[Archive]:
    """The archives in a path such as `a.zip`, `a.zip/folder` or `part-*.tar`; none if it is no such path."""
    path = next((path for path in (source, *source.parents) if file_types.is_archive(path.name)), None)
    if path is None or path.is_dir():
        return []
    inside = "".join(f"{part}/" for part in source.relative_to(path).parts)
    if path.exists():
        return [Archive(path, prefix="", inside=inside)]
    matches = sorted(match for match in path.parent.glob(path.name) if not file_types.is_hidden(match.name))
    if not matches:
        raise FileNotFoundError(f"{path} does not exist")
    return shards({match.name: match for match in matches}, inside)


def shards(paths: Mapping[str, Path], inside: str = "") -> list[Archive]:
    """Archives whose own names start their images' names, since each may number its members from zero."""
    return [Archive(path, prefix=f"{name}/", inside=inside) for name, path in sorted(paths.items())]


def images(source: Path, archives: list[Archive]) -> list[Member]:
    _require_distinct_files(archives)
    allowance, spool = limits.Allowance(archive.path for archive in archives), tars.Spool()
    found: list[Member] = []
    for archive in archives:
        is_zip = archive.path.name.lower().endswith(".zip")
        found += zips.images(archive, allowance) if is_zip else tars.images(archive, allowance, spool)
    left_out = sum((archive.left_out for archive in archives), collections.Counter[str]())
    file_types.report_left_out(
        source, len(found), left_out, of_archives="Archives in archives are not opened"
    )
    if not archives[0].prefix and not archives[0].inside:
        _enter_own_folder(archives[0], found)
    return found


def _require_distinct_files(archives: list[Archive]) -> None:
    first: dict[object, Path] = {}
    for path in (archive.path for archive in archives):
        if not path.is_file():  # opening a pipe would wait for ever
            raise FileNotFoundError(f"{path} does not exist or is not a file")
        if (other := first.setdefault(stored.identity(path) or path, path)) != path:
            raise ValueError(
                f"{other} and {path} are one archive, whose images would count twice; remove one"
            )


def _enter_own_folder(archive: Archive, members: list[Member]) -> None:
    """Makes `photos.zip` stand for `photos/`, if that folder holds all of its images.

    A top folder of another name may be the only person or class, whose subfolders must not count as people.
    """
    own = f"{file_types.archive_stem(archive.path.name)}/"
    if all(member.name.startswith(own) for member in members):
        archive.inside = own
        for member in members:
            member.name = member.name.removeprefix(own)
