"""What the harness exposes, what it reads, and what it refuses."""

import base64
import gc
import ipaddress
import os
import pickle
import stat
import threading
import zlib
from multiprocessing.util import get_temp_dir
from pathlib import Path

import psutil
import pytest
from harness_parts import Rows, Stream
from torch.utils.data import DataLoader

from repro_loader import HarnessError, Scenario, Trace, UsageError, check, record
from repro_loader.settings.token import Replay
from repro_loader.testing._snapshot_file import Snapshot


def connections(process):
    return process.net_connections() if hasattr(process, "net_connections") else process.connections()  # psutil 5


def test_ranks_listen_on_loopback_only_and_keep_their_files_private(repro):
    def look(env):
        family = [psutil.Process(), *psutil.Process().parents()[:3]]  # the leader, the launcher and the server
        listening = [each.laddr.ip for member in family for each in connections(member) if each.status == "LISTEN"]
        scratch = Path(get_temp_dir()).parent  # the sockets of `multiprocessing` lie within
        return listening, os.environ["MASTER_ADDR"], stat.S_IMODE(scratch.stat().st_mode)

    for listening, master, mode in repro.run(look, ranks=2):
        assert listening
        assert all(ipaddress.ip_address(address).is_loopback for address in (*listening, master))
        assert mode == 0o700


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_pickle_in_place_of_a_token_or_a_snapshot_is_refused(tmp_path):
    payload = pickle.dumps(Trap(str(tmp_path / "sprung")), protocol=0)
    (tmp_path / "snapshot.json").write_bytes(payload)
    with pytest.raises(UsageError, match="cannot be read"):
        Snapshot.read(tmp_path / "snapshot.json")
    with pytest.raises(UsageError, match="damaged"):
        Replay.decode("rl1." + base64.urlsafe_b64encode(zlib.compress(payload)).decode())
    assert not (tmp_path / "sprung").exists()


def test_a_drawn_value_in_a_token_is_a_literal_and_never_code():
    class Code:
        def __repr__(self):
            return "print('run')"

    with pytest.raises(UsageError, match="damaged"):
        Replay.decode(Replay("crash", ("a.py:b",), {}, (Scenario(params=(("n", Code()),)),)).encode())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ranks": 65}, "ranks: .* 1 to 64"),
        ({"workers": 65}, "workers: .* 0 to 64"),
        ({"ranks": 64, "workers": 8}, "more than 512 processes"),
        ({"epochs": 1001}, "epochs: .* 1 to 1000"),
        ({"virtual_ranks": 65537}, "1 to 65536"),
    ],
)
def test_a_limit_is_refused_before_anything_runs(options, message):
    with pytest.raises(UsageError, match=message):
        check(lambda env: os._exit(1), **options)


def test_a_token_or_a_scenario_cannot_pass_the_limits():
    with pytest.raises(UsageError, match="1 to 64"):
        Replay.decode(Replay("crash", ("a.py:b",), {}, (Scenario(ranks=10**6),)).encode())
    with pytest.raises(UsageError, match="0 to 64"):
        record(Rows(), scenario=Scenario(workers=10**6))


def test_a_cyclic_sample_is_digested_and_one_nested_too_deep_is_refused():
    def cyclic(*_):
        sample = {"id": 1}
        sample["self"] = sample
        return [sample]

    def deep(*_):
        sample = [None] * 9
        for _ in range(1001):
            sample = [sample]
        return [{"tree": sample}]

    assert record(lambda env: DataLoader(Stream(cyclic), None, collate_fn=lambda sample: sample)).completed
    with pytest.raises(UsageError, match=r"tree.* nested more than 1000 deep; leave it out with ignore="):
        record(lambda env: DataLoader(Stream(deep), None, collate_fn=lambda sample: sample))


def test_a_run_that_records_too_much_is_stopped():
    def flood(env):
        from repro_loader.recording.context import here

        with open(here.folder / "events-0", "wb") as events:
            events.truncate(2**28 + 1)  # sparse, so that it costs no disk
        yield 1
        threading.Event().wait()

    with pytest.raises(HarnessError, match="more than 256 MB of events; lower max_batches"):
        record(flood)


def test_checks_leave_no_descriptor_process_or_trace_behind():
    def holdings():
        gc.collect()
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        traces = sum(type(each) is Trace for each in gc.get_objects())
        return len(family), sum(member.num_fds() for member in family), traces

    record(range(4))
    before = holdings()
    for _ in range(5):
        record(range(4))
    assert all(now <= then for now, then in zip(holdings(), before, strict=True))
