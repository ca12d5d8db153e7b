"""Tar and zip archives, against the folder that they were packed from."""

import gzip
import hashlib
import io
import os
import shutil
import stat
import tarfile
import tempfile
import tracemalloc
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from tta_jax._images import batching
from tta_jax._images.archives import limits, members
from tta_jax._images.image_set import open_images

KINDS = ["tar", "tar.gz", "tar.bz2", "tar.xz", "zip"]


def pack(path, contents, method=zipfile.ZIP_DEFLATED):
    """`contents` maps names to bytes, or to the target of a link; it may be a list of such pairs."""
    pairs = contents.items() if isinstance(contents, dict) else contents
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w") as archive:
            for name, content in pairs:
                entry = zipfile.ZipInfo(name)
                entry.external_attr = (stat.S_IFLNK if isinstance(content, str) else stat.S_IFREG) << 16
                archive.writestr(entry, content, method)
        return path
    with tarfile.open(path, "w:" + path.name.partition(".tar")[2][1:]) as archive:
        for name, content in pairs:
            entry = tarfile.TarInfo(name)
            if isinstance(content, str):
                entry.type, entry.linkname = tarfile.SYMTYPE, content
                archive.addfile(entry)
            else:
                entry.size = len(content)
                archive.addfile(entry, io.BytesIO(content))
    return path


def bytes_of(file):
    with file.open() as opened:
        return opened.read()


def read(source):
    return {file.name: bytes_of(file) for file in open_images(source).files}


def people(source):
    return {person.id: len(person.paths) for person in open_images(source, group_by="folder").records}


def replace(path, old, new):
    assert old in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old, new))


@pytest.mark.parametrize("kind", ["tar", "gztar", "bztar", "xztar", "zip"])
@pytest.mark.parametrize("top", [".", "photos"])
def test_a_packed_folder_keeps_its_ids_digests_classes_and_people(photos, contents, tmp_path, kind, top):
    archive = shutil.make_archive(tmp_path / "photos", kind, photos if top == "." else tmp_path, top)
    images = open_images(archive)
    assert [(record.id, record.paths[0].digest()) for record in images.records] == [
        (name, hashlib.sha256(content).hexdigest()[:32]) for name, content in contents.items()
    ]
    assert images.class_names() == ["2"] * 3 + ["cat"] * 4 + ["hound"] * 3
    assert people(archive) == {"2": 3, "cat": 4, "hound": 3}


@pytest.mark.parametrize("kind", ["tar", "tar.gz", "zip"])
def test_threads_read_members_in_any_order(tmp_path, kind, monkeypatch):
    monkeypatch.setattr(members, "_MOST_BYTES_IN_MEMORY", 60_000)
    rng = np.random.default_rng(0)
    contents = {f"{index}.png": rng.bytes(rng.integers(80_000)) for index in range(20)}
    files = batching.shuffled(open_images(pack(tmp_path / f"a.{kind}", contents)).files * 20, 0)
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(lambda file: bytes_of(file) == contents[file.name], files))


def test_a_compressed_tar_is_expanded_only_into_a_nameless_file_of_its_owner(tmp_path, contents, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    image = open_images(pack(tmp_path / "a.tar.gz", contents)).files[0]
    with image._spool.borrowed() as file:
        assert os.fstat(file.fileno()).st_mode & 0o077 == 0
    assert not list(scratch.iterdir())


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_temporary_folder_is_named(tmp_path, contents, monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: Path("/dev/full").open("r+b"))  # noqa: SIM115
    with pytest.raises(OSError, match=r"No space left .* TMPDIR"):
        open_images(pack(tmp_path / "a.tar.gz", contents))


def test_shards_are_one_set_whose_people_span_them(tmp_path, capsys):
    shards = tmp_path / "shards"
    pack(shards / "part-1.tar.gz", {"ann/0.png": b"c", "bo/1.png": b"d"})
    pack(shards / "part-0.tar.gz", {"ann/0.png": b"a", "cy/1.png": b"b"})
    pack(shards / "extra.zip", {"bo/2.png": b"e"})
    (shards / "_SUCCESS").touch()
    parts = {
        **{"part-0.tar.gz/ann/0.png": b"a", "part-0.tar.gz/cy/1.png": b"b"},
        **{"part-1.tar.gz/ann/0.png": b"c", "part-1.tar.gz/bo/1.png": b"d"},
    }
    assert read(shards / "part-*.tar.gz") == parts
    assert [record.id for record in open_images(shards).records] == ["extra.zip/bo/2.png", *parts]
    assert "such as 'ann/0.png', are in more than one archive" in capsys.readouterr().err
    assert people(shards) == {"ann": 2, "bo": 2, "cy": 1}
    assert "the people are the 3 first-level folders inside the archives" in capsys.readouterr().err


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_an_archive_under_two_names_is_refused(tmp_path, link):
    link(pack(tmp_path / "a.tar", {"0.png": b"a"}), tmp_path / "latest.tar")
    with pytest.raises(ValueError, match="are one archive"):
        open_images(tmp_path)


@pytest.mark.skipif(not Path("/dev/fd").exists(), reason="counts open files")
def test_no_file_stays_open_for_each_shard(tmp_path):
    for index in range(12):
        pack(tmp_path / f"{index}.{KINDS[index % 3 - 1]}", {"0.png": b"a"})
    before = len(list(Path("/dev/fd").iterdir()))
    images = open_images(tmp_path)
    assert [bytes_of(file) for file in images.files] == [b"a"] * 12
    assert len(list(Path("/dev/fd").iterdir())) <= before + 1


def test_a_folder_with_images_leaves_its_archives_out_as_before(photos, contents, capsys):
    pack(photos / "backup.tar.gz", contents)
    assert read(photos) == contents
    assert "(.tar.gz: 1). To read the archives instead" in capsys.readouterr().err


def test_a_top_folder_of_another_name_is_one_person_until_the_path_enters_it(tmp_path, capsys):
    contents = {"ann/study1/0.png": b"a", "ann/study2/0.png": b"b"}
    assert people(pack(tmp_path / "monday.zip", contents)) == {"ann": 2}
    assert f"such as '{tmp_path / 'monday.zip' / 'ann'}'" in capsys.readouterr().err
    assert people(tmp_path / "monday.zip" / "ann") == {"study1": 1, "study2": 1}
    # An archive for each person, named after them.
    assert people(pack(tmp_path / "each" / "ann.zip", contents).parent) == {"ann": 2}


@pytest.mark.parametrize("kind", ["tar", "zip"])
def test_names_are_tidied_and_what_is_no_image_is_left_out(tmp_path, kind, capsys):
    images = ["a\\1.png", "./b//2.png", "/c/3.png", "été/IM1"]
    others = ["__MACOSX/a/1.png", "a/._1.png", ".git/HEAD", "DICOMDIR", "a/1.json", "more.zip"]
    archive = pack(tmp_path / f"x.{kind}", dict.fromkeys(images + others, b"x"))
    assert list(read(archive)) == ["a/1.png", "b/2.png", "c/3.png", "été/IM1"]
    assert "(no extension: 1, .json: 1, .zip: 1). Archives in archives" in capsys.readouterr().err


def test_names_that_are_not_marked_as_utf_8(tmp_path):
    archive = pack(tmp_path / "a.zip", {"XX.png": b"a", "cafYYY.png": b"b"})
    replace(archive, b"XX.png", "é.png".encode())
    replace(archive, b"YYY", "ééé".encode("cp437"))
    assert read(archive) == {"é.png": b"a", "cafééé.png": b"b"}
    latin = {b"caf\xe9.png".decode(errors="surrogateescape"): b"a"}
    assert [record.id for record in open_images(pack(tmp_path / "a.tar", latin)).records] == [
        "caf\\udce9.png"
    ]


@pytest.mark.parametrize("kind", ["tar", "zip"])
def test_a_link_keeps_its_slot_and_is_never_followed(photos, contents, classifier, tmp_path, kind, capsys):
    packed = {"a.png": str(photos / "cat" / "0.png"), "b.png": contents["cat/0.png"], "c.png": "b.png"}
    files = open_images(pack(tmp_path / f"x.{kind}", packed)).files
    (batch,) = batching.read([files], classifier, 3, "")
    assert batch.readable.tolist() == [False, True, False]
    assert f"x.{kind}/c.png: it is a link" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["tar", "zip"])
def test_a_damaged_member_keeps_its_slot_and_changes_no_other(photos, contents, classifier, tmp_path, kind):
    archive = pack(tmp_path / f"a.{kind}", contents, zipfile.ZIP_STORED)
    replace(archive, contents["cat/3.png"], bytes(len(contents["cat/3.png"])))
    found, expected = (
        next(batching.read([[record.paths[0] for record in open_images(source).records]], classifier, 10, ""))
        for source in (archive, photos)
    )
    assert found.readable.tolist() == [name != "cat/3.png" for name in contents]
    np.testing.assert_array_equal(found.pixels[found.readable], expected.pixels[found.readable])
    assert (open_images(archive).files[4].digest() is None) == (kind == "zip")  # only zip has a checksum


@pytest.mark.parametrize("kind", KINDS)
def test_a_cut_archive_is_refused_wherever_it_is_cut(tmp_path, contents, kind):
    archive = pack(tmp_path / f"a.{kind}", contents)
    whole = archive.read_bytes()
    end = len(whole.rstrip(b"\0")) if kind == "tar" else len(whole)
    for length in (*range(0, end, 512), end - 1):
        archive.write_bytes(whole[:length])
        with pytest.raises(ValueError, match="damaged, cut short"):
            open_images(archive)


@pytest.mark.parametrize("junk", [b"x" * 512, bytes(512)])
def test_a_broken_tar_header_never_hides_the_members_after_it(tmp_path, junk):
    archive = pack(tmp_path / "a.tar", {"0.png": b"a", "1.png": b"b", "2.png": b"c"})
    replace(archive, archive.read_bytes()[1024:1536], junk)
    with pytest.raises(ValueError, match="damaged"):
        open_images(archive)


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize("kind", ["tar", "zip"])
@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["a/0.png", "a/0.png"], "holds 'a/0.png' twice"),
        (["a/0.png", ".\\a\\0.png"], "holds 'a/0.png' twice"),
        (["ann/../bo/0.png"], "points outside"),
        (["inner.tar.gz"], "holds no images .* Archives in archives are not opened"),
        ([], "holds no images"),
    ],
)
def test_names_that_cannot_be_used_are_refused(tmp_path, kind, names, cause):
    with pytest.raises(ValueError, match=cause):
        open_images(pack(tmp_path / f"x.{kind}", [(name, b"x") for name in names]))


def test_a_zip_that_is_encrypted_or_oddly_compressed_is_refused(tmp_path):
    with pytest.raises(ValueError, match="other than Deflate"):
        open_images(pack(tmp_path / "a.zip", {"0.png": b"a"}, zipfile.ZIP_BZIP2))
    content = bytearray(pack(tmp_path / "a.zip", {"0.png": b"a"}).read_bytes())
    content[content.index(b"PK\1\2") + 8] |= 1  # the first flag of the directory's entry
    (tmp_path / "a.zip").write_bytes(content)
    with pytest.raises(ValueError, match="is encrypted"):
        open_images(tmp_path / "a.zip")


@pytest.mark.parametrize("kind", ["tar.gz", "zip"])
@pytest.mark.parametrize(
    ("limit", "enough", "too_little", "cause"),
    [
        ("MAX_MEMBERS", 4, 3, "limit of 3 archive members"),
        ("MAX_IMAGE_BYTES", 500_000, 499_999, "'0.png', which is over the limit of 499,999 bytes"),
        ("BYTES_ALWAYS_ALLOWED", 2_100_000, 1_900_000, "limit of 1,900,000 bytes"),
    ],
)
def test_shards_share_the_limits(tmp_path, monkeypatch, kind, limit, enough, too_little, cause):
    for shard in "ab":
        pack(tmp_path / f"{shard}.{kind}", dict.fromkeys(["0.png", "1.png"], bytes(500_000)))
    monkeypatch.setattr(limits, limit, enough)
    assert len(open_images(tmp_path).files) == 4
    monkeypatch.setattr(limits, limit, too_little)
    with pytest.raises(ValueError, match=cause):
        open_images(tmp_path)


@pytest.mark.parametrize(
    ("name", "kind", "size", "cause"),
    [
        ("a.png", tarfile.REGTYPE, 3 * 10**9, "over the limit of 2,000,000,000 bytes"),
        ("a.png", tarfile.REGTYPE, 15 * 10**8, "limit of 1,000,000,000 bytes"),
        ("a.txt", tarfile.REGTYPE, 10**12, "limit of 1,000,000,000 bytes"),
        ("a", tarfile.XHDTYPE, 10**8, "header over the limit"),
        ("a.txt", tarfile.REGTYPE, -512, "damaged"),
    ],
)
def test_a_tar_is_refused_from_the_size_in_a_header(tmp_path, name, kind, size, cause):
    header = tarfile.TarInfo(name)
    header.type, header.size = kind, size
    first = tarfile.TarInfo("empty.txt").tobuf()
    (tmp_path / "a.tgz").write_bytes(gzip.compress(first + header.tobuf(tarfile.GNU_FORMAT) + bytes(1024)))
    with pytest.raises(ValueError, match=cause):
        open_images(tmp_path / "a.tgz")


def test_a_compressed_tar_is_not_held_in_memory(tmp_path):
    archive = pack(tmp_path / "a.tar.gz", {f"{index}.png": bytes(1_000_000) for index in range(12)})
    tracemalloc.start()
    digests = {file.digest() for file in open_images(archive).files}
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert digests == {hashlib.sha256(bytes(1_000_000)).hexdigest()[:32]}
    assert peak < 4_000_000
