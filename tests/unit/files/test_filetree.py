"""From a directory to a manifest, through batches and a store, and back to a directory."""

import asyncio
import hashlib
import itertools
import os
import random
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
from bare_hosts import read_files, write_files

from gpulaunch.base.rpc import RemoteError
from gpulaunch.cluster.state.record import SyncSettings
from gpulaunch.errors import InputError
from gpulaunch.files import code
from gpulaunch.files.host import batches
from gpulaunch.files.host import manifest as formats
from gpulaunch.files.host.checkout import Checkout
from gpulaunch.files.host.manifest import Entry
from gpulaunch.files.host.project import with_links
from gpulaunch.files.host.store import ObjectStore, ObjectWriter
from gpulaunch.files.options import FileOptions
from gpulaunch.files.put import names_on_hosts
from gpulaunch.files.tree import manifest as manifests
from gpulaunch.files.tree.manifest import make_manifest
from gpulaunch.files.tree.scan import Scanner


@pytest.fixture
def store(tmp_path):
    (store := ObjectStore(tmp_path / "objects")).create()
    return store


async def send(manifest, store, most_batches=None):
    """Returns the bytes of content that it took."""
    sent = 0
    while missing := store.missing(manifest.digest):
        offsets, writer = store.resume_offsets(), ObjectWriter(store, missing)
        wanted = {digest: offsets.get(digest, 0) for digest in missing}
        for batch in [each async for each in batches.pack(manifest.objects(wanted))]:
            if most_batches == 0:
                writer.close()
                return sent
            writer.write(batch.data)
            sent, most_batches = sent + batch.content_size, most_batches and most_batches - 1
    return sent


async def check_out(source, store, checkout):
    manifest = (await code.take_snapshot(SyncSettings(directory=str(source)))).manifest
    await send(manifest, store)
    return checkout.update(store.entries(manifest.digest), store)


def described(folder):
    def describe(path):
        if path.is_symlink():
            return os.readlink(path)
        return (path.read_bytes(), path.stat().st_mode) if path.is_file() else "directory"

    return {path.relative_to(folder): describe(path) for path in Path(folder).rglob("*")}


@pytest.mark.parametrize("seed", range(8))
async def test_a_checkout_follows_any_series_of_changes(tmp_path, store, seed):
    chance, checkout = random.Random(seed), Checkout(tmp_path / "host/work")
    names = ["a", "b c", "-n", "é", "new\nline", os.fsdecode(b"\xff")]
    for version in range(4):
        (source := tmp_path / f"version-{version}").mkdir()
        for _ in range(25):
            path = source.joinpath(*chance.choices(names, k=chance.randint(1, 3)))
            parents = [each for each in path.parents if each.is_relative_to(source)]
            if os.path.lexists(path) or any(p.is_file() or p.is_symlink() for p in parents):
                continue
            path.parent.mkdir(parents=True, exist_ok=True)
            if (kind := chance.random()) < 0.7:
                path.write_bytes(chance.randbytes(chance.choice([0, 1, 1, 999, 2**20 + 1])))
                path.chmod(chance.choice([0o644, 0o755, 0o400]))
            elif kind < 0.85:
                path.symlink_to(chance.choice(names))
            else:
                path.mkdir()
        assert await check_out(source, store, checkout) == []
        assert described(checkout.directory) == described(source)
    checkout.close()
    assert list((tmp_path / "host").iterdir()) == []


async def test_what_the_users_code_wrote_is_never_replaced_or_deleted(tmp_path, store):
    source, checkout = tmp_path / "source", Checkout(tmp_path / "work")
    write_files(source, {"edited": "1", "dropped/file": "1", "same": "1"})
    await check_out(source, store, checkout)
    written = {"edited": "2", "dropped/result": "mine", "later": "mine"}
    write_files(checkout.directory, written)
    write_files(source, {"edited": "3", "later": "theirs"})
    (source / "dropped/file").unlink()

    assert await check_out(source, store, checkout) == ["edited", "later"]
    assert {name for name, _ in checkout.written()} == written.keys()
    checkout.close()
    assert read_files(checkout.directory) == written


@pytest.mark.parametrize("seed", range(5))
def test_a_huge_files_digest_is_the_same_however_it_is_cut(monkeypatch, seed):
    monkeypatch.setattr(formats, "_HUGE", 100)
    monkeypatch.setattr(formats, "_BLOCK", 64)
    rng = random.Random(seed)
    content = rng.randbytes(rng.choice([101, 128, 1000]))
    blocks = (content[start : start + 64] for start in range(0, len(content), 64))
    expected = hashlib.sha3_256(b"".join(hashlib.sha256(each).digest() for each in blocks))
    hasher = formats.Hasher(len(content))
    cuts = sorted(rng.choices(range(len(content) + 1), k=8))
    for start, end in itertools.pairwise([0, *cuts, len(content)]):
        hasher.update(content[start:end])
    assert hasher.finish() == formats.digest_of(content) == expected.hexdigest()
    assert formats.digest_of(content[:100]) == hashlib.sha256(content[:100]).hexdigest()


@pytest.mark.parametrize("huge", [2**20, 2**30])
async def test_an_interrupted_file_resumes_and_a_changed_one_is_refused(
    tmp_path, store, monkeypatch, huge
):
    monkeypatch.setattr(formats, "_HUGE", huge)
    (file := tmp_path / "file").write_bytes(os.urandom(5 * 2**20))
    manifest = await make_manifest(Scanner().scan(str(file), "file"), "file")
    await send(manifest, store, most_batches=5)
    assert 2**20 < await send(manifest, store) < 3 * 2**20

    (other := ObjectStore(tmp_path / "other")).create()
    file.write_bytes(os.urandom(5 * 2**20))
    with pytest.raises(RemoteError, match="changed while it was being sent"):
        await send(manifest, other)


@pytest.mark.parametrize("batches_of_the_other", [1, None], ids=["under way", "finished"])
async def test_two_transfers_may_both_be_told_to_resume_a_file(
    tmp_path, store, batches_of_the_other
):
    (file := tmp_path / "file").write_bytes(os.urandom(5 * 2**20))
    manifest = await make_manifest(Scanner().scan(str(file), "file"), "file")
    await send(manifest, store, most_batches=4)
    missing, offsets = store.missing(manifest.digest), store.resume_offsets()
    rest = [batch.data async for batch in batches.pack(manifest.objects(offsets))]
    other, late = ObjectWriter(store, missing), ObjectWriter(store, missing)

    for batch in rest[:batches_of_the_other]:
        other.write(batch)
    for batch in rest:
        late.write(batch)
    await send(manifest, store)
    other.close()

    assert [Path(store.path(digest)).read_bytes() for digest in missing] == [file.read_bytes()]


@pytest.mark.parametrize("size", [4, 2], ids=["whole", "cut short"])
async def test_an_object_that_arrives_again_replaces_only_a_damaged_one(tmp_path, store, size):
    (file := tmp_path / "file").write_text("text")
    manifest = await make_manifest(Scanner().scan(str(file), "file"), "file")
    await send(manifest, store)
    [digest] = (entry.content for entry in store.entries(manifest.digest))
    os.link(stored := Path(store.path(digest)), first := tmp_path / "first")
    os.truncate(first, size)

    async for batch in batches.pack(manifest.objects({digest: 0})):
        ObjectWriter(store, {digest: 4}).write(batch.data)

    assert stored.read_text() == "text" and stored.samefile(first) == (size == 4)
    assert not store.resume_offsets()


async def test_one_new_file_among_many_costs_one_part(tmp_path, store, monkeypatch):
    monkeypatch.setattr(manifests, "_SETTLING_TIME", -(10**9))
    write_files(source := tmp_path / "source", {f"{n}.py": str(n) for n in range(2000)})
    first = await send(await make_manifest(Scanner().scan(str(source)), "source"), store)
    read, entry = [], manifests._Reader._entry
    monkeypatch.setattr(manifests._Reader, "_entry", lambda *a: read.append(a) or entry(*a))
    write_files(source, {"1000a.py": "new"})

    second = await send(await make_manifest(Scanner().scan(str(source)), "source"), store)

    assert 0 < len(read) < 1000 and second < first / 2


async def test_an_edit_that_keeps_size_and_time_is_seen(tmp_path):
    file, digests = tmp_path / "file", set()
    for text in "ab":
        file.write_text(text)
        os.utime(file, (1, 1))
        digests.add((await make_manifest(Scanner().scan(str(file), "file"), "file")).digest)
    assert len(digests) == 2


def test_links_stay_inside_or_are_followed_but_never_in_circles(tmp_path):
    write_files(tmp_path, {"tree/sub/file": "", "beside/file": ""})
    links = {
        "relative": "sub/file",
        "sub/absolute": tmp_path / "tree/sub/file",
        "beside": "../beside",
        "data": tmp_path / "beside",
        "above": "..",
    }
    for name, target in links.items():
        (tmp_path / "tree" / name).symlink_to(target)
    (tmp_path / "beside/back").symlink_to("../tree/sub")
    os.mkfifo(tmp_path / "tree/pipe")
    scanner = Scanner(keeps_absolute_links=True)

    found = {each.path: each for each in scanner.scan(str(tmp_path / "tree"))}

    assert {path: each.origin for path, each in found.items() if each.kind == "link"} == {
        "relative": "sub/file",
        "sub/absolute": "file",
        "beside/back": "../sub",
        "data": str(tmp_path / "beside"),
        "above": "..",
    }
    assert found["beside/file"].kind == "file"
    assert (scanner.kept_links, len(scanner.special_files)) == (["above", "data"], 1)


def synced_files(folder, store, **settings):
    snapshot = asyncio.run(code.take_snapshot(SyncSettings(directory=str(folder), **settings)))
    asyncio.run(send(snapshot.manifest, store))
    return {each.path for each in store.entries(snapshot.manifest.digest) if each.kind == "file"}


@pytest.mark.parametrize("start, ending", [(b"", b"\n"), (b"\xef\xbb\xbf", b"\r\n")])
def test_gitignore_applies_from_the_repositorys_top(tmp_path, store, start, ending):
    rules = start + ending.join([b"*.log", b"!", b"\\", b"/sub/top", b"*.so", b"caf\xe9"])
    files = ["a.log", "keep.log", "top", "deep/top", "env/pyvenv.cfg", "pkg/_C.so", "other.so"]
    write_files(tmp_path, {".gitignore": rules, "sub/.gitignore": "!keep.log"})
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    write_files(tmp_path / "sub", dict.fromkeys([*files, os.fsdecode(b"caf\xe9")], ""))

    found = synced_files(tmp_path / "sub", store, editable_packages=[str(tmp_path / "sub/pkg")])

    assert found == {".gitignore", "keep.log", "deep/top", "pkg/_C.so"}


def test_a_directory_beyond_the_limit_names_its_largest_files(tmp_path, store):
    write_files(tmp_path / "project", {"train.py": "x", "weights.pt": ""})
    os.truncate(tmp_path / "project/weights.pt", code.MOST_BYTES)
    with pytest.raises(InputError, match=r"(?s)limited to 1.0 GiB.*GiB  weights.pt.*gpulaunch put"):
        synced_files(tmp_path / "project", store)


def test_sync_does_not_send_the_home_directory_unless_it_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="your SSH keys"):
        FileOptions(sync=True).synced_directory()
    assert FileOptions(sync=True, sync_dir=str(tmp_path)).synced_directory() == str(tmp_path)


def test_a_job_sees_what_was_put_but_keeps_its_code():
    entries = [Entry("data", "directory"), Entry("data/README", "file"), Entry("run.py", "file")]
    linked = with_links(
        entries, {k: Path("/put", k) for k in ("data", "deep/er", "run.py")}, Path("/job")
    )
    assert {each.path: each.content for each in linked} == {
        "run.py": "",
        "data": "../put/data",
        "deep": "",
        "deep/er": "../../put/deep/er",
    }


def test_put_keeps_a_path_inside_the_project_and_refuses_a_clash(tmp_path, monkeypatch):
    (tmp_path / "sub").mkdir()
    monkeypatch.chdir(tmp_path / "sub")
    assert list(names_on_hosts(["a/b/", "a/b/c", "/mnt/x"], [os.getcwd()])) == ["x", "a/b"]
    assert list(names_on_hosts(["a", "../b"], [str(tmp_path), os.getcwd()])) == ["b", "sub/a"]
    for paths in (["/one/x", "/two/x"], ["x/deep", "/mnt/x"], ["."]):
        with pytest.raises(InputError):
            names_on_hosts(paths, [os.getcwd()])


@pytest.mark.parametrize("bytes_per_second, is_compressed", [(1e6, True), (1e11, False)])
async def test_a_fast_link_does_not_wait_for_zlib(monkeypatch, bytes_per_second, is_compressed):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(batches, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(batches, "_THREADS", 1)
    content = os.urandom(2**16).hex().encode() * 400
    arrived = []
    async for batch in batches.pack([batches.Outgoing("key", content)]):
        clock.now += len(batch.data) / bytes_per_second
        arrived.append(batch)
        if is_compressed and len(arrived) == 8:
            break
    assert (len(arrived[-1].data) < arrived[-1].content_size) == is_compressed
    assert content.startswith(b"".join(p.data for b in arrived for p in batches.unpack(b.data)))
