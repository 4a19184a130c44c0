"""The mount as a file system: by others' tests, and by what several hosts see of each other."""

import random
from types import SimpleNamespace

import psutil
import pytest
from lab.places import program
from mount_helpers import Export

from gpulaunch.mounts.host import nodes

BOTH_KERNELS = pytest.mark.parametrize("like_old_kernel", [False, True], ids=["new", "old"])


@pytest.fixture(scope="module")
def hosts(module_lab):
    """Each has the account `u`, with other numbers and another home."""
    made = module_lab.hosts("a", "b", "c")
    for others, host in enumerate(made):
        for number in range(others):
            host.add_user(f"other{number}")
        host.add_user("u")
    return made


@pytest.fixture
def like_old_kernel():
    return False


@pytest.fixture
def shared(hosts, like_old_kernel):
    """A Python on the serving host `a`, and on `b` and `c` in their mounts."""
    a, b, c = hosts
    with Export(a, user="u") as export:
        points = [export.mount(host, "u", like_old_kernel) for host in (b, c)]
        yield SimpleNamespace(
            export=export,
            point=points[0],
            a=export.python(a, export.directory, "u"),
            b=export.python(b, points[0], "u"),
            c=export.python(c, points[1], "u"),
        )


def random_operation(rng):
    """A line of Python, and the number of the open file that it needs, if any."""

    def path():
        return "/".join(rng.choices(["x", "y", "é z"], k=rng.choice([1, 1, 1, 2, 2, 3])))

    file = rng.randrange(4)
    data = f"b'{rng.random()}' * {rng.choice([1, 10, 3000])}"
    size = rng.choice([0, 1, 100, 5000, 70000])
    flags = rng.choice(["O_RDONLY", "O_WRONLY", "O_RDWR", "O_RDWR"])
    flags += "".join(f"|os.O_{f}" for f in ("CREAT", "TRUNC", "APPEND") if rng.random() < 0.4)
    by_name = [
        f"Path({path()!r}).write_bytes({data})",
        f"digest(Path({path()!r}).read_bytes())",
        f"os.close(os.open({path()!r}, os.O_CREAT | os.O_EXCL, 0o640))",
        f"os.mkdir({path()!r})",
        f"os.makedirs({path()!r}, exist_ok=True)",
        f"os.rmdir({path()!r})",
        f"os.unlink({path()!r})",
        f"os.rename({path()!r}, {path()!r})",
        f"os.link({path()!r}, {path()!r}, follow_symlinks=False)",
        f"os.symlink({path()!r}, {path()!r})",
        f"os.readlink({path()!r})",
        f"os.truncate({path()!r}, {size})",
        f"os.chmod({path()!r}, {rng.choice([0o755, 0o700, 0o750])})",
        f"os.utime(p := {path()!r}, ns=(1, {rng.randrange(10**18)})) or os.stat(p).st_mtime_ns",
        f"describe(os.stat({path()!r}))",
        f"describe(os.lstat({path()!r}))",
        f"sorted((e.name, e.is_dir(), e.is_symlink()) for e in os.scandir({path()!r}))",
    ]
    by_descriptor = [
        f"reopen({file}, {path()!r}, os.{flags})",
        f"reopen({file}, {path()!r}, os.{flags})",
        f"os.pwrite(files[{file}], {data}, {size})",
        f"digest(os.pread(files[{file}], 9000, {size}))",
        f"os.ftruncate(files[{file}], {size})",
        f"describe(os.fstat(files[{file}]))",
        f"os.fsync(files[{file}])",
    ]
    operation = rng.choice(by_name + by_descriptor)
    return operation, file if operation in by_descriptor else None


VOCABULARY = """
from zlib import crc32 as digest
files = [-1] * 4
def reopen(number, path, flags):
    opened = os.open(path, flags, 0o644)
    if files[number] >= 0:
        os.close(files[number])
    files[number] = opened
    if stat.S_ISDIR(os.fstat(opened).st_mode):
        os.close(opened)
        files[number] = -1
def describe(found):
    size = 0 if stat.S_ISDIR(found.st_mode) else found.st_size
    return found.st_mode, found.st_nlink, size, found.st_uid == os.getuid()
def tree():
    paths = (os.path.join(top, n) for top, *both in os.walk(".") for names in both for n in names)
    return {p: (describe(os.lstat(p)), os.path.isfile(p) and digest(Path(p).read_bytes()))
            for p in paths}
"""


@pytest.mark.parametrize("seed", range(2))
def test_random_operations_from_three_hosts_equal_those_on_one(hosts, shared, seed):
    rng = random.Random(seed)
    a = hosts[0]
    plain = shared.export.python(a, a.run("mktemp", "-d", user="u").stdout.strip(), "u")
    pythons = [shared.a, shared.b, shared.c]
    for python in (plain, *pythons):
        python(VOCABULARY)
    for step in range(1500):
        operation, file = random_operation(rng)
        python = rng.choice(pythons) if file is None else pythons[-file % 3]
        assert python(operation) == plain(operation), f"step {step}: {operation}"
    assert [python("tree()") for python in pythons] == [plain("tree()")] * 3


@BOTH_KERNELS
def test_a_rewritten_file_is_read_anew(shared):
    for content in ("1", "666666", "777777", ""):
        shared.a(f"Path('f').write_text({content!r}); os.utime('f', (0, 0))")
        assert shared.b("Path('f').read_text()") == content


def test_what_was_read_ahead_is_never_stale(shared):
    shared.a("f = open('f', 'wb', buffering=0); f.write(bytes(8 * 2**20))")
    shared.b("f = open('f', 'rb', buffering=0); block = mmap.mmap(-1, 2**20)")
    read = "block[: f.readinto(block)].strip(b'\\0').decode()"
    assert [shared.b(read) for _ in range(4)] == [""] * 4
    for number in range(4, 7):
        shared.a(f"os.pwrite(f.fileno(), b'new', {number} * 2**20 + 7)")
        assert shared.b(read) == "new"
    shared.a("f.truncate(7 * 2**20)")
    assert shared.b("f.readinto(block)") == 0


@BOTH_KERNELS
def test_a_long_write_has_arrived_when_it_returns(shared):
    shared.b("f = open('f', 'w+b', buffering=0)")
    for number in range(1, 20):
        shared.b("f.write(bytes(2**22))")
        assert shared.a("os.path.getsize('f')") == number * 2**22


def test_a_large_write_never_shows_a_hole(shared):
    shared.b("f = open('f', 'wb', buffering=0)")
    shared.b.begin("f.write(b'x' * 2**26)")
    shared.a("f = open('f', 'rb', buffering=0); holes = 0")
    shared.a("while f.tell() < 2**26: holes += f.read(2**18).count(0)")
    assert (shared.b.result(), shared.a("holes")) == (2**26, 0)


@BOTH_KERNELS
def test_appends_from_all_hosts_are_whole(shared):
    pythons = {"a": shared.a, "b": shared.b, "c": shared.c}
    for python in pythons.values():
        python("log = open('log', 'a+b', buffering=0)")
    for name, python in pythons.items():
        python.begin(f"for n in range(200): log.write(b'{name}' * 3000 + b'%d\\n' % n)")
    for python in pythons.values():
        assert python.result() is None
    expected = [name * 3000 + str(n) for name in pythons for n in range(200)]
    assert sorted(shared.b("Path('log').read_text().split()")) == sorted(expected)


def test_a_file_that_is_replaced_again_and_again_can_always_be_read(shared):
    shared.a("Path('latest').write_text('whole')")
    shared.a.begin(
        "while not os.path.exists('done'):"
        "  Path('draft').write_text('whole'); os.rename('draft', 'latest')"
    )
    assert shared.b("list({Path('latest').read_text() for _ in range(200)})") == ["whole"]
    shared.b("Path('done').touch()")
    assert shared.a.result() is None


@pytest.mark.parametrize("lock", ["flock", "lockf"])
def test_a_lock_keeps_every_other_host_out(shared, lock):
    take = f"fcntl.{lock}(f, fcntl.LOCK_EX | fcntl.LOCK_NB)"
    for python in (shared.a, shared.b, shared.c):
        python("f = open('lock', 'w')")
    assert shared.b(take) is None
    assert [shared.a(take), shared.c(take)] == ["EAGAIN", "EAGAIN"]

    shared.c("signal.signal(signal.SIGALRM, lambda *_: 1 / 0); signal.setitimer(0, 0.1)")
    assert "ZeroDivisionError" in shared.c(f"fcntl.{lock}(f, fcntl.LOCK_EX)")

    shared.c.begin(f"fcntl.{lock}(f, fcntl.LOCK_EX)")
    shared.b("f.close()")
    assert shared.c.result() is None
    assert shared.a(take) == "EAGAIN"

    shared.c.process.kill()
    assert shared.a(f"fcntl.{lock}(f, fcntl.LOCK_EX)") is None
    shared.b("f = open('lock', 'w')")
    assert shared.b(take) == "EAGAIN"


@BOTH_KERNELS
def test_sqlite_takes_rows_from_all_hosts(shared):
    pythons = shared.a, shared.b, shared.c
    for python in pythons:
        python("db = sqlite3.connect('db', timeout=60, isolation_level=None)")
        python("db.execute('create table if not exists t (x)'); db.execute('pragma synchronous=0')")
    for python in pythons:
        python.begin("for n in range(40): db.execute('insert into t values (?)', ['x' * 300])")
    assert [python.result() for python in pythons] == [None] * 3
    for python in pythons:
        assert python("db.execute('select count(*) from t').fetchone()") == [120]
        assert python("db.execute('pragma integrity_check').fetchone()") == ["ok"]


def test_sqlite_cannot_write_in_wal_mode(shared):
    shared.a("db = sqlite3.connect('db', isolation_level=None)")
    shared.a("db.execute('pragma journal_mode=wal'); db.execute('create table t (x)')")
    shared.b("db = sqlite3.connect('db', isolation_level=None)")
    assert "OperationalError" in shared.b("db.execute('insert into t values (1)')")


@BOTH_KERNELS
def test_a_mapped_file_is_written_by_its_close(shared):
    shared.a("Path('f').write_bytes(bytes(10000))")
    shared.b("with open('f', 'r+b') as f, mmap.mmap(f.fileno(), 0) as m: m[5000:5002] = b'hi'")
    shared.c("f = open('f'); m = mmap.mmap(f.fileno(), 0, access=mmap.ACCESS_READ)")
    assert shared.c("m.find(b'hi')") == 5000


def test_a_working_directory_follows_a_move_by_another_host(shared):
    shared.b("os.mkdir('old'); os.chdir('old')")
    shared.c("os.rename('old', 'new')")
    assert shared.b("Path('f').write_text('x')") == 1
    assert shared.a("os.listdir('new')") == ["f"]


def test_links_and_moves_do_not_lead_outside(hosts, shared):
    hosts[0].path("/tmp/only-on-a").write_text("private")
    shared.b("os.symlink('/tmp/only-on-a', 'link'); os.symlink('..', 'up')")
    assert shared.b("Path('link').read_text()") == "ENOENT"
    assert shared.b("Path('up/only-on-a').read_text()") == "ENOENT"
    shared.b("os.mkdir('inside'); os.chdir('inside')")
    shared.a("os.rename('inside', '../outside')")
    assert shared.b("Path('f').write_text('x')") == "ESTALE"


def test_the_server_holds_few_descriptors(shared):
    count = 3 * nodes.MOST_PINS
    shared.a(f"for n in range({count}): os.makedirs(f'd/{{n}}'); Path(f'd/{{n}}/f').touch()")
    shared.c("os.chdir('d/0')")
    assert shared.b("sum(p.stat().st_size + 1 for p in Path('d').glob('*/f'))") == count
    assert psutil.Process(shared.export.server.pid).num_fds() < nodes.MOST_PINS + 30
    assert shared.c("os.listdir()") == ["f"]


@pytest.mark.extended
@pytest.mark.timeout(900)
def test_a_quarter_of_a_million_files_cost_the_server_little(shared):
    server = psutil.Process(shared.export.server.pid)
    before = server.memory_info().rss
    seen = 0
    for folder in range(50):
        shared.a(f"os.mkdir('{folder}')")
        shared.a(f"for n in range(5000): os.mknod(f'{folder}/{{n}}')")
        seen += shared.b(f"sum(p.stat().st_size + 1 for p in Path('{folder}').iterdir())")
    assert seen == 250_000
    assert server.num_fds() < nodes.MOST_PINS + 30
    assert server.memory_info().rss < before + 10 * 2**20


@BOTH_KERNELS
def test_fio_finds_what_it_wrote(hosts, shared):
    common = "--size=8m", "--verify=crc32c", "--verify_fatal=1", f"--directory={shared.point}"
    jobs = [
        *("--name=large", "--rw=write", "--bs=2m"),
        *("--name=random", "--rw=randrw", "--bsrange=4k-96k", "--numjobs=2", "--fsync=64"),
        *("--name=mapped", "--rw=randwrite", "--bs=64k", "--ioengine=mmap"),
    ]
    hosts[1].run(program("fio"), *common, *jobs, user="u")


def test_git_finds_its_repository_sound(hosts, shared):
    script = """
        git init -q; git config user.name u; git config user.email u@b
        for n in 1 2 3; do seq $n 5000 > "file $n"; git add .; git commit -qm $n; done
        git gc -q; git checkout -q HEAD~2; git fsck --strict; test -z "$(git status --porcelain)"
    """
    hosts[1].run("sh", "-ec", f"cd {shared.point}; {script}", user="u")
    hosts[0].run("git", "-C", shared.export.directory, "fsck", "--strict", user="u")


@pytest.mark.extended
@BOTH_KERNELS
def test_cpythons_own_tests_pass(hosts, shared):
    # These open thousands of files, at several round trips each, which takes minutes.
    options = "-i '*many_open_files'"
    modules = "test_os test_shutil test_fcntl test_mmap test_tempfile test_glob"
    script = f"TMPDIR={shared.point} exec /usr/bin/python3 -m test -W {options} {modules}"
    assert "All 6 tests OK" in hosts[1].run("sh", "-c", script, user="u", timeout=230).stdout
