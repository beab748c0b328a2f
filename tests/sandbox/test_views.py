"""Each view of the files behaves as the real ones would, and leaves those as they were."""

import errno
import fcntl
import os
import pickle
import shutil
import socket
import sqlite3
import stat
import subprocess
import sys
import tempfile
import threading
import traceback
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from repro_loader.history.events import WriteRefused
from repro_loader.history.storage import read_events
from repro_loader.sandbox import linux
from repro_loader.sandbox.entering import enter, with_the_best_way
from repro_loader.sandbox.model import LARGEST_COPY, Sandbox, Way
from repro_loader.sandbox.scratch import Scratch, remove_tree

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has these")

STRANGER = 12345  # a user with no rights


def in_a_child(work):
    """Return what `work` returns, or None if the process ends first."""
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            try:
                answer = (True, work())
            except BaseException:
                answer = (False, traceback.format_exc())
            with open(writer, "wb") as pipe:
                pickle.dump(answer, pipe)
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader, "rb") as pipe:
        answer = pipe.read()
    os.waitpid(child, 0)
    has_worked, result = pickle.loads(answer) if answer else (True, None)
    assert has_worked, result
    return result


class Place:
    """A project, a folder outside it and a folder that stays real, on which one user works in one way."""

    def __init__(self, way, user):
        self.way, self.user = way, user
        self.root = Path(tempfile.mkdtemp()).resolve()
        self.project, self.real, self.scratch = (self.root / name for name in ("project", "real", "scratch"))
        for folder in (self.project, self.real, self.scratch):
            folder.mkdir()
        real = ("/dev", "/proc", "/sys", str(self.real), str(self.scratch))
        self.sandbox = Sandbox(str(self.scratch / "files"), str(self.project), real, (way, Way.UNENFORCED))

    def run(self, work, *, sandboxed=True):
        def as_the_user():
            if self.user != os.geteuid():
                become(self.user)
            os.chdir(self.project)
            if sandboxed:
                enter(self.sandbox)
            return work()

        remove_tree(self.sandbox.folder)
        for path in [self.root, *self.root.rglob("*")] if self.user != os.geteuid() else ():
            os.lchown(path, self.user, self.user)
        return in_a_child(as_the_user)


def become(user):
    import repro_loader.sandbox.supervisor.serving  # noqa: F401  The stranger may not be able to read Python's files.

    os.setgroups([])
    os.setgid(user)
    os.setuid(user)
    linux.call("prctl", 4, 1, 0, 0, 0)  # A process that changes its user loses its own files in /proc.


def open_place(way, user):
    if user == "stranger" and os.geteuid():
        pytest.skip("only root can become another user")
    place = Place(way, STRANGER if user == "stranger" else os.geteuid())
    try:
        if place.run(lambda: with_the_best_way(place.sandbox).way, sandboxed=False) is not way:
            assert not os.environ.get("REQUIRE_SANDBOXES"), f"this system has no {way.value}"
            pytest.skip(f"this system has no {way.value}")
        yield place
    finally:
        remove_tree(place.root)


@pytest.fixture(scope="module", params=["own user", "stranger"])
def user(request):
    return request.param


@pytest.fixture(scope="module", params=[Way.OVERLAY, Way.SUPERVISOR], ids=lambda way: way.value)
def shared_place(request, user):
    yield from open_place(request.param, user)


@pytest.fixture
def place(shared_place):
    fill(shared_place.project)
    return shared_place


def fill(project):
    shutil.rmtree(project)
    (project / "a/a").mkdir(parents=True)
    (project / "a/b").write_text("inner")
    (project / "a/a/a").write_text("innermost")
    (project / "b").write_text("outer")
    (project / "c").symlink_to("a")


def contents(folder="."):
    def of(path):
        mode = os.lstat(path).st_mode
        if stat.S_ISDIR(mode):
            return contents(path)
        return os.readlink(path) if stat.S_ISLNK(mode) else (Path(path).read_bytes(), stat.S_IMODE(mode))

    return {name: of(os.path.join(folder, name)) for name in os.listdir(folder)}


def append(path):
    with open(path, "a") as file:
        file.write("more")


def from_within(path):
    before = os.getcwd()
    os.chdir(path)
    try:
        Path("b").write_text("from within")
        return os.getcwd(), sorted(os.listdir("."))
    finally:
        os.chdir(before)


def rename(old, new):
    try:
        os.rename(old, new)
    except OSError as error:
        if error.errno == errno.EXDEV:  # The run is made again under a supervisor.
            raise NotImplementedError from None
        raise


OF_ONE_PATH = {
    "write": lambda path: Path(path).write_text("new"),
    "append": append,
    "create": lambda path: os.close(os.open(path, os.O_CREAT | os.O_EXCL)),
    "read": lambda path: Path(path).read_text(),
    "truncate": lambda path: os.truncate(path, 2),
    "chmod": lambda path: os.chmod(path, 0o750),
    "mkdir": os.mkdir,
    "rmdir": os.rmdir,
    "remove": os.remove,
    "rmtree": lambda path: shutil.rmtree(path),
    "list": lambda path: sorted(os.listdir(path)),
    "kind": lambda path: stat.S_IFMT(os.stat(path).st_mode),
    "resolve": os.path.realpath,
    "from within": from_within,
}
OF_TWO_PATHS = {"rename": rename, "symlink": os.symlink}
PATHS = st.lists(st.sampled_from("aabcd"), min_size=1, max_size=3).map("/".join)
STEPS = st.tuples(st.sampled_from(sorted(OF_ONE_PATH)), PATHS) | st.tuples(
    st.sampled_from(sorted(OF_TWO_PATHS)), PATHS, PATHS
)


def take(steps):
    seen = []
    for name, *paths in steps:
        try:
            seen.append((OF_ONE_PATH | OF_TWO_PATHS)[name](*paths))
        except NotImplementedError:
            return seen
        except OSError as error:
            seen.append(errno.errorcode.get(error.errno))
    return [*seen, contents()]


@settings(max_examples=int(os.environ.get("VIEW_EXAMPLES", "15")), derandomize=True, deadline=None, database=None)
@given(st.lists(STEPS, min_size=8, max_size=40))
def test_any_calls_give_what_they_would_on_the_real_files_and_change_none(shared_place, steps):
    fill(shared_place.project)
    before = contents(shared_place.project)
    seen = shared_place.run(lambda: take(steps))
    assert contents(shared_place.project) == before
    real = shared_place.run(lambda: take(steps), sandboxed=False)
    assert seen == (real if shared_place.way is Way.SUPERVISOR else real[: len(seen)])


def test_other_programs_work_in_the_view(place):
    commands = """
        set -e; cp -a a copy; mkdir -p new/deep; cd new; echo 1 > deep/one; mv deep/one ../one; cd ..
        tar cf all.tar a b; rm -r a; sed -i s/outer/edited/ b; touch -d 2001-01-01 b; ln one two; tar xf all.tar a
        chmod 600 one; find . -type f | sort; cat b two a/b; date -r b +%Y
    """
    before = contents(place.project)
    seen = place.run(lambda: subprocess.check_output(commands, shell=True))
    assert contents(place.project) == before
    assert seen == place.run(lambda: subprocess.check_output(commands, shell=True), sandboxed=False)
    assert b"edited1\ninner2001" in seen


def test_a_database_changes_only_in_the_view(place):
    def rows(script=""):
        database = sqlite3.connect(place.project / "runs.db")
        database.executescript(script)
        return database.execute("select * from runs").fetchall(), database.close()

    assert in_a_child(lambda: rows("create table runs (name); insert into runs values (1), (2)"))[0] == [(1,), (2,)]
    assert place.run(lambda: rows("pragma journal_mode=wal; delete from runs where name = 1"))[0] == [(2,)]
    assert rows()[0] == [(1,), (2,)]


@pytest.mark.parametrize("name", ["b", "new.lock"])
def test_the_processes_of_a_run_share_their_locks(place, name):
    def is_free():
        with open(name, "a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
        return True

    def while_held_and_after():
        with open(name, "a") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            held = in_a_child(is_free)
        return held, in_a_child(is_free)

    assert place.run(while_held_and_after) == (False, True)


def test_sockets_and_pipes_that_a_run_makes_connect(place):
    def talk():
        with socket.socket(socket.AF_UNIX) as server, socket.socket(socket.AF_UNIX) as client:
            server.bind("a/socket")
            server.listen()
            client.connect("c/socket")
            client.send(b"socket")
            heard = server.accept()[0].recv(9)
        os.mkfifo("pipe")
        threading.Thread(target=Path("pipe").write_bytes, args=[b"pipe"]).start()
        return heard, Path("pipe").read_bytes()

    assert place.run(talk) == (b"socket", b"pipe")
    assert sorted(os.listdir(place.project)) == ["a", "b", "c"]


def test_a_server_outside_the_run_stays_in_reach(place):
    def call():
        with socket.socket(socket.AF_UNIX) as client:
            Path("new").touch()
            client.connect("socket")
            return client.send(b"hello")

    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(place.project / "socket"))
        server.listen()
        assert place.run(call) == 5
        with server.accept()[0] as connection:
            assert connection.recv(9) == b"hello"


def test_a_real_folder_is_written_and_a_link_in_it_leads_back_into_the_view(place):
    def write():
        (place.real / "kept").write_text("kept")
        (place.real / "link").symlink_to(place.project / "b")
        (place.real / "link").write_text("changed")
        shutil.move("a/b", place.real / "moved")
        return Path("b").read_text()

    before = contents(place.project)
    assert place.run(write) == "changed"
    assert contents(place.project) == before
    assert [(place.real / name).read_text() for name in ("kept", "link", "moved")] == ["kept", "outer", "inner"]


def test_a_huge_sparse_file_is_changed_without_being_filled(place):
    def change():
        with open("sparse", "r+b") as file:
            file.seek(50 * LARGEST_COPY)
            file.write(b"new")
        return os.stat("sparse").st_size, os.stat("sparse").st_blocks < 1000

    with open(place.project / "sparse", "wb") as file:
        file.truncate(100 * LARGEST_COPY)
    assert place.run(change) == (100 * LARGEST_COPY, True)
    assert os.stat(place.project / "sparse").st_blocks == 0


def test_what_the_user_may_not_write_stays_unwritable(place):
    if not place.user:
        pytest.skip("root may write anything")
    os.chmod(place.project / "b", 0o444)
    assert place.run(lambda: take([("append", "b")]))[0] == "EACCES"


def test_the_root_of_a_rootless_container_can_make_a_removed_folder_again():
    def as_its_root(place):
        user, group = os.geteuid(), os.getegid()
        linux.call("unshare", 0x10000000)
        for name, text in {"uid_map": f"0 {user} 1", "setgroups": "deny", "gid_map": f"0 {group} 1"}.items():
            Path("/proc/self", name).write_text(text)
        enter(place.sandbox)
        return take([("rmtree", "a"), ("mkdir", "a"), ("list", "a")])[:3]

    for place in open_place(Way.OVERLAY, "own user"):
        fill(place.project)
        assert place.run(lambda place=place: as_its_root(place), sandboxed=False) == [None, None, []]


def test_a_supervisor_refuses_by_name_what_it_cannot_do(user):
    for place in open_place(Way.SUPERVISOR, user):
        assert place.run(lambda: subprocess.call([shutil.copy("/bin/true", "./made")]) and None) is None
        (refusal,) = read_events(place.scratch)
        assert isinstance(refusal, WriteRefused)
        assert (refusal.path, refusal.call) == (str(place.project / "made"), "execve")


def test_landlock_alone_refuses_every_change_of_contents(user):
    steps = [
        ("write", "b"),
        ("append", "a/b"),
        ("remove", "b"),
        ("mkdir", "d"),
        ("rename", "b", "d"),
        ("truncate", "b"),
    ]
    for place in open_place(Way.LANDLOCK, user):
        fill(place.project)
        before = contents(place.project)
        assert place.run(lambda: take(steps)) == [*["EACCES"] * len(steps), before]
        assert place.run(lambda: os.path.isdir(tempfile.mkdtemp()))


def test_the_scratch_folder_of_a_killed_owner_is_removed_by_the_next_and_a_live_one_is_not(tmp_path):
    live, abandoned = Scratch(str(tmp_path)), in_a_child(lambda: Scratch(str(tmp_path)).path)
    (abandoned / "work/closed").mkdir(parents=True)
    (abandoned / "work").chmod(0)
    later = Scratch(str(tmp_path))
    assert set(tmp_path.iterdir()) == {live.path, later.path}
