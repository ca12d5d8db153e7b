"""Finding the images in a folder, or else in the archives that it holds."""

import collections
import heapq
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from tta_jax._images import file_types
from tta_jax._images.archives import listing
from tta_jax._images.stored import File, StoredImage


def find(folder: Path) -> Sequence[StoredImage]:
    """Every image under `folder`. A file counts by its name alone, whatever it holds."""
    files, archives, others = [], {}, collections.Counter[str]()
    for name in _names(folder):
        if file_types.is_image(name):
            files.append(File(folder, name))
            continue
        others[file_types.suffix(name)] += 1
        if file_types.is_archive(name):
            archives[name] = folder / name
    if archives and not files:
        return listing.images(folder, listing.shards(archives))
    advice = f"To read the archives instead, give one or a pattern such as '{folder / '*.tar'}'"
    file_types.report_left_out(folder, len(files), others, of_archives=advice)
    return files


def _names(top: Path) -> Iterator[str]:
    """The files that are not hidden. Each folder is visited once, or its records would be used twice.

    Links are followed after real folders, and the link with the shallowest target first. Otherwise a link
    into one person's folder could be visited first, and those images would count as another person's.
    """
    seen, waiting = set(), [(0, top)]
    while waiting:
        for parent, folders, names in os.walk(heapq.heappop(waiting)[1], onerror=_raise):
            if (real := Path(parent).resolve()) in seen:
                folders.clear()
                continue
            seen.add(real)
            folders[:] = sorted(name for name in folders if not file_types.is_hidden(name))
            for link in (path for name in folders if (path := Path(parent, name)).is_symlink()):
                heapq.heappush(waiting, (len(link.resolve().parts), link))
            start = "".join(f"{part}/" for part in Path(parent).relative_to(top).parts)
            yield from (start + name for name in names if not file_types.is_hidden(name))


def _raise(error: OSError) -> None:
    raise error
