"""At every way in, each run starts from the same files, and leaves them as they were."""

import json
import mmap
import os
import select
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil
import pytest
from script_parts import HEAD, check_script

from repro_loader import Scenario, check, record
from repro_loader.cli import display
from repro_loader.history.events import Sandboxed
from repro_loader.sandbox.model import LARGEST_COPY, Way

pytestmark = pytest.mark.slow

WRITES = """
    import pathlib, shutil, sqlite3, subprocess, tempfile
    import numpy as np
    from safetensors.torch import load_file, save_file

    for folder in map(pathlib.Path, (".", os.path.dirname(__file__) + "/inner", sys.argv[1])):
        assert (folder / "last.pt").read_text() == "the user's" and not (folder / "new").exists()
        assert [str(path.relative_to(folder)) for path in folder.glob("old/**/*.txt")] == ["old/deep/log.txt"]
        assert len(list(os.walk(folder / "old"))) == 2 and not (folder / "old").is_symlink()
        (folder / "new/deeper").mkdir(parents=True)
        torch.save(POINTS, folder / "last.pt")
        save_file({"points": POINTS}, folder / "model.safetensors")
        np.save(folder / "new/deeper/points.npy", POINTS.numpy())
        with open(folder / "old/deep/log.txt", "a") as log:
            log.write(", and more")
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as draft:
            draft.write(b"moved")
        os.replace(draft.name, folder / "kept.txt")
        os.symlink((folder / "kept.txt").absolute(), folder / "latest")
        (folder / "latest").write_text("through a link")
        sqlite3.connect(folder / "new/runs.db").execute("create table runs (name)")
        assert torch.load(folder / "last.pt").equal(load_file(folder / "model.safetensors")["points"])
        assert (folder / "old/deep/log.txt").read_text() == "the user's, and more"
        assert (folder / "kept.txt").read_text() == "through a link"
        shutil.copytree(folder / "old", folder / "new/copy")
        shutil.rmtree(folder / "old")
        assert "old" not in os.listdir(folder) and (folder / "new/copy/deep/log.txt").exists()
        torch.jit.save(torch.jit.script(torch.nn.Identity()), str(folder / "kept.txt"))
        subprocess.run(["rm", "-r", "new/copy"], cwd=folder, check=True)
    subprocess.run("echo outside Python > last.pt; echo too > made.txt", shell=True, check=True)
    os.chdir("new")
    pathlib.Path("in a new working directory").touch()
"""
TRAINS = "\n    for epoch in range(2):\n        sum(DataLoader(POINTS, 4))"


def contents(folder):
    paths = [path for path in folder.rglob("*") if path.name not in ("report.json", "train.py")]
    return {
        path: (path.lstat().st_mode, path.is_file() and (path.read_bytes(), path.stat().st_mtime_ns)) for path in paths
    }


@pytest.fixture
def elsewhere(project):
    """Fill the project, a folder in it and a folder outside it, and see afterwards that nothing has changed."""
    for folder in (project, project / "inner", outside := project.parent / "outside"):
        (folder / "old/deep").mkdir(parents=True)
        for name in ("last.pt", "model.safetensors", "kept.txt", "old/deep/log.txt"):
            (folder / name).write_text("the user's")
    before = contents(project.parent)
    yield str(outside)
    assert contents(project.parent) == before


@pytest.fixture
def pipe(tmp_path_factory, monkeypatch):
    """A run can signal through this, since it lies in a download cache."""
    monkeypatch.setenv("TORCH_HOME", str(folder := tmp_path_factory.mktemp("cache")))
    os.mkfifo(folder / "pipe")
    return folder / "pipe"


def in_ways(*ways):
    return pytest.mark.parametrize("way", ways, indirect=True, ids=lambda way: way.value)


def restricted(way, *arguments):
    """Return the command line for a system that really forbids the better ways."""
    helper = Path(__file__).parents[1] / "sandbox/restricted.py"
    return [sys.executable, str(helper), way.value, sys.executable, "-m", "repro_loader", *arguments]


def way_of(trace):
    return Way(trace.of(Sandboxed)[0].way)


def target(source):
    Path("train.py").write_text("import os, subprocess, torch\n" + textwrap.dedent(source))
    return "train.py:build"


@in_ways(Way.OVERLAY, Way.SUPERVISOR)
def test_a_script_sees_its_own_writes_and_no_earlier_runs(elsewhere, way):
    assert check_script(WRITES + TRAINS, "--ranks=1", arguments=[elsewhere]).is_clean("nondeterministic")


@in_ways(Way.OVERLAY, Way.SUPERVISOR)
@pytest.mark.parametrize("changes", [{"start": "spawn"}, {"mixed_hash_seeds": True}], ids=str)
def test_the_ranks_and_workers_of_a_run_share_one_view(elsewhere, way, changes):
    source = """
        class Reads:
            def __len__(self): return 2
            def __getitem__(self, number):
                assert not os.path.exists("old") and open(f"rank-{number}").read() == "written"
                return number

        def build(env):
            if env.rank == 0:
                subprocess.run(["rm", "-r", "old"], check=True)
            with open(f"rank-{env.rank}", "x") as file:
                file.write("written")
            torch.distributed.barrier()
            return torch.utils.data.DataLoader(Reads(), num_workers=int(env.rank == 1))
    """
    trace = record(target(source), scenario=Scenario.from_json({"ranks": 2, "workers": 1, "epochs": 1, **changes}))
    assert trace.completed
    assert way is Way.OVERLAY or way_of(trace) is way


def test_what_an_overlay_cannot_do_is_done_under_a_supervisor(elsewhere):
    trace = record(target("def build(env): return os.rename('old', 'new') or os.listdir('new')"), epochs=1)
    assert (trace.completed, way_of(trace)) == (True, Way.SUPERVISOR)


def test_a_large_file_can_be_read_through_a_writable_descriptor_and_a_write_to_it_is_refused(project):
    with open("large", "wb") as file:
        os.posix_fallocate(file.fileno(), 0, LARGEST_COPY + mmap.PAGESIZE)
    try:
        assert record(target("def build(env): return list(open('large', 'r+b').read(4))"), epochs=1).completed
        report = check(target("def build(env): open('large', 'r+b', 0).write(b'x')"), scenario=Scenario())
    finally:
        os.remove("large")
    assert report.findings == []
    assert f"its write to {project / 'large'} was refused (open): it is over 1 GB" in report.notes[0]


def test_a_slow_import_of_the_users_that_writes_stays_in_the_sandbox(project, tmp_path_factory, monkeypatch):
    shared = tmp_path_factory.mktemp("shared")
    (shared / "prepares.py").write_text(f"import os, time\ntime.sleep(1.5)\nos.system('touch {shared}/prepared')")
    (shared / "slow_tools.py").write_text("import prepares")
    monkeypatch.syspath_prepend(shared)
    assert record(target("import slow_tools\ndef build(env): return range(4)"), epochs=1).completed
    assert not (shared / "prepared").exists()


def test_one_note_tells_of_a_slow_cache_that_each_run_builds_again(project):
    source = """
        def build(env):
            if not os.path.exists("tokens.bin"):
                __import__("time").sleep(1)
                open("tokens.bin", "w").write("12345678")
            open("train.log", "a").write("built")
            return list(map(int, open("tokens.bin").read()))
    """

    def notes():
        report = check(target(source), profile="quick", ranks=1, workers=0, delays="off")
        return [note for note in report.notes if "cache" in note]

    (note,) = notes()
    assert f"to write {project / 'tokens.bin'} again" in note
    Path("tokens.bin").write_text("12345678")
    assert notes() == []


def test_a_scripts_slow_results_are_no_cache(project):
    body = TRAINS + "\n        __import__('time').sleep(0.6 - epoch / 10)\n        torch.save(0, 'last.pt')"
    assert "cache" not in check_script(body, "--ranks=1").notes


@in_ways(Way.OVERLAY, Way.SUPERVISOR)
@pytest.mark.parametrize(("cache", "stays"), [("../cache/torch", True), ("cache", False)])
def test_a_download_cache_stays_real_unless_it_lies_in_the_project(project, monkeypatch, way, cache, stays):
    monkeypatch.setenv("TORCH_HOME", str(project / cache))
    record(target(f"def build(env): return [os.system('mkdir -p {cache} && touch {cache}/weights')]"), epochs=1)
    assert (project / cache / "weights").exists() == stays


@pytest.mark.parametrize("ending", ["raise KeyError(7)", "os.abort()"])
def test_a_crash_leaves_the_files(elsewhere, ending):
    finding = check_script(f"{WRITES}\n    {ending}", "--ranks=1", arguments=[elsewhere]).only("crash")
    assert ("KeyError: 7" if "KeyError" in ending else "SIGABRT") in finding["message"]
    assert "repro-loader-" not in json.dumps(finding)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_the_files_and_a_report_of_what_has_run(elsewhere, pipe, ending):
    waits = f"""
    if os.environ["WORLD_SIZE"] == "1":
        sum(DataLoader(POINTS, 4))
        sys.exit()
    open({str(pipe)!r}, "w").close()
    __import__("signal").pause()
    """
    only_one_writes = "if os.environ['RANK'] == '1':\n    __import__('signal').pause()\n"
    Path("train.py").write_text(HEAD + only_one_writes + textwrap.dedent(WRITES + waits))
    code = "import signal, sys; signal.signal(2, signal.default_int_handler); import repro_loader.cli as cli; "
    command = [
        sys.executable,
        "-c",
        code + "sys.exit(cli.main())",
        "run",
        "--json=../report.json",
        "train.py",
        elsewhere,
    ]
    listener = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert select.select([listener, process.stdout], [], [])[0] == [listener]
        finally:
            process.send_signal(ending)
            os.close(listener)
        assert f"This report is partial: {ending.name}" in process.communicate()[0]
    report = json.loads(Path("../report.json").read_text())
    assert (process.returncode, {run["ranks"] for run in report["runs"]}) == (128 + ending, {1})
    assert {check["status"] for check in report["checks"]} == {"not-checked"}


@in_ways(Way.LANDLOCK)
@pytest.mark.parametrize(
    ("write", "words"),
    [
        ("try: open('last.pt', 'w')\n    except OSError: pass", "last.pt was refused (open, at "),
        ("torch.save(1, 'last.pt')", "last.pt was refused (torch.save, at "),
        ("subprocess.run(['rm', 'last.pt'], check=True)", "'last.pt': Permission denied, at "),
    ],
    ids=["hidden", "compiled", "program"],
)
def test_without_a_view_a_write_is_refused_by_name_and_nothing_passes(elsewhere, way, write, words):
    report = check(target(f"def build(env):\n    {write}\n    return range(4)"), scenario=Scenario())
    assert (report.findings, {each.status for each in report.checks}) == ([], {"not-checked"})
    assert words in report.notes[0]
    assert "--in-place" in report.notes[0]


@in_ways(Way.LANDLOCK)
def test_a_write_that_only_some_runs_make_leaves_no_pass_either(elsewhere, way):
    source = "def build(env):\n    if env.num_workers: os.mkdir('new')\n    return range(4)"
    report = check(target(source), profile="quick", ranks=1, workers=[0, 1], delays="off")
    assert any(trace.completed for trace in report.traces)
    assert all("new was refused (os.mkdir" in each.reason for each in report.checks)


def test_where_nothing_is_enforced_the_last_line_says_so(elsewhere):
    source = "def build(env):\n    if env.num_workers: os.remove('last.pt')\n    return range(4)"
    command = restricted(Way.UNENFORCED, "check", target(source), "--profile=quick", "--ranks=1")
    lines = subprocess.run(command, capture_output=True, text=True, check=False).stdout.splitlines()
    assert "last.pt was refused (os.remove" in lines[0] + lines[1]
    assert "cannot keep compiled code or other programs from changing your files" in lines[-1]


def test_a_kill_leaves_nothing_on_a_system_that_forbids_mounts(elsewhere, pipe):
    source = f"def build(env): os.system('rm last.pt; touch new; true > {pipe}; sleep 999')"
    listener = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    with subprocess.Popen(restricted(Way.SUPERVISOR, "check", target(source)), stdout=subprocess.PIPE) as process:
        try:
            assert select.select([listener, process.stdout], [], [])[0] == [listener]
            family = psutil.Process(process.pid).children(recursive=True)
            scratch = [Path(each.cmdline()[-1]) for each in psutil.Process(process.pid).children()]
            assert any(list(folder.glob("*/files/changes/**/new")) for folder in scratch)
        finally:
            process.kill()
            os.close(listener)
    alive = psutil.wait_procs(family, timeout=60)[1]
    assert [each for each in alive if each.status() != psutil.STATUS_ZOMBIE] == []
    assert not any(folder.exists() for folder in scratch)


def test_samples_may_hold_the_paths_of_their_files(elsewhere):
    body = "paths = [os.path.abspath(f'{n}.png') for n in range(8)]\nlist(DataLoader(paths, 4))"
    assert check_script(body, "--profile=standard", "--ranks=1").is_clean("nondeterministic")


def test_in_place_writes_the_real_files_and_a_pipe_gets_progress(project, monkeypatch, capsys):
    monkeypatch.setattr(display, "PROGRESS_SECONDS", 0.01)
    check_script("\n    open('log', 'a').write('.')" + TRAINS, "--in-place", "--ranks=1")
    assert len(Path("log").read_text()) > 1
    assert "runs planned so far have ended" in capsys.readouterr().err
