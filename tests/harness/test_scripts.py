"""`repro-loader run` on training scripts that know nothing of us: their loaders, loops and ranks."""

import json
import textwrap
from pathlib import Path

import pytest
from script_parts import HEAD, check_script

from repro_loader.cli import main
from repro_loader.search.scripts import investigate_script
from repro_loader.settings.options import Options
from repro_loader.settings.perturbations import Rerun
from repro_loader.settings.scenario import Extent, Scenario
from repro_loader.settings.script import Script
from repro_loader.settings.token import Replay

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("project")]
COVERAGE = ("shard-overlap", "missing-samples")

TEXTBOOK = """
    def evaluate(model, loader):
        with torch.no_grad():
            return sum(model.module(batch.cuda()).sum() for batch in loader)

    def main(bug=""):
        model = start()
        sampler = DistributedSampler(POINTS, seed=dist.get_rank() * 100 * (bug == "seed"))
        first = DataLoader(POINTS, 4, sampler=None if bug == "sampler" else sampler, num_workers=8, pin_memory=True)
        second = DataLoader(POINTS[40:] if bug == "leak" else HELD_OUT, 8)
        test_loader = DataLoader(HELD_OUT + 100, 8)
        for epoch in range(5):
            print("a batch has the shape", next(iter(first)).shape)
            if bug != "set_epoch":
                sampler.set_epoch(epoch)
            for batch in first:
                model(batch.cuda().div_(48)).sum().backward()
            if dist.get_rank() == 0:
                evaluate(model, second)
            dist.barrier()
        evaluate(model, test_loader)

    if __name__ == "__main__":
        main(*sys.argv[1:])
"""


def test_every_loader_of_a_correct_script_is_checked_in_the_same_runs(monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED")
    result = check_script(TEXTBOOK, workers="0,2")
    assert result.is_clean(*COVERAGE, "nondeterministic", "repeated-epoch", "wrong-pin-device", "not-pinned")
    for number, name in enumerate(("train", "validation", "test"), 1):
        assert f"Loader {number} is the {name} loader, built at" in result.notes
    assert "The train and validation loaders have no sample in common." in result.notes
    assert len(result.report["runs"]) < 17
    assert {run["steps"] for run in result.plain_runs} == {1}


@pytest.mark.parametrize(
    ("bug", "name", "line"),
    [
        ("set_epoch", "repeated-epoch", "for batch in first"),
        ("seed", "shard-overlap", "sampler = DistributedSampler"),
        ("sampler", "shard-overlap", "first = DataLoader"),
        ("leak", "shard-overlap", "second = DataLoader"),
    ],
)
def test_a_bug_is_caught_at_its_line_and_replays(bug, name, line):
    result = check_script(TEXTBOOK, arguments=[bug])
    finding = result.only(name)
    assert line in result.line_of(finding)
    assert finding["witness"][0].startswith("the train loader, built at")
    if bug in ("set_epoch", "leak"):  # One finding is of a single loader, and the other of two.
        assert main(["replay", finding["replay"]]) == 1


def test_a_token_that_names_one_loader_replays():
    Path("train.py").write_text("import torch\nlist(torch.utils.data.DataLoader(range(8), sampler=[0, 0, 0, 1, 1]))[9]")
    target = "script:" + json.dumps(["train.py", [], "train.py:2\n0.0\ntrain.py:2"])
    assert main(["replay", Replay("crash", (target,), {}, (Scenario(),)).encode()]) == 1


UNSHARDED_STREAMS = """
    class Stream(IterableDataset):
        def __init__(self, rows):
            self.rows = rows
        def __iter__(self):
            return iter(self.rows)

    train_loader, val_loader = DataLoader(Stream(POINTS), 4), None
    val_loader = DataLoader(Stream(HELD_OUT), 4)
    for epoch in range(2):
        sum(train_loader)
        sum(val_loader)
"""


def test_one_cause_in_two_loaders_is_one_finding():
    witness = check_script(UNSHARDED_STREAMS, "--ranks=1", workers="0,2").only("shard-overlap")["witness"]
    assert (witness[0].partition(",")[0], witness[1]) == ("the train loader", "also in: validation")
    alone = check_script(UNSHARDED_STREAMS, "--ranks=1", "--loader=2", workers="0,2").only("shard-overlap")
    assert alone["witness"][0].startswith("the validation loader")
    assert main(["run", "--loader=3", "--profile=quick", "train.py"]) == 2


LOOPS = {
    "counts its steps": """
        for epoch in range(3):
            sampler.set_epoch(epoch)
            batches = iter(loader)
            for _ in range(len(loader)):
                step(next(batches))
    """,
    "works out the epoch from the step": """
        batches = iter(loader)
        for number in range(40):
            try:
                batch = next(batches)
            except StopIteration:
                sampler.set_epoch(number // len(loader))
                batch = next(batches := iter(loader))
            step(batch)
    """,
    "deals out the batches": """
        torch.manual_seed(0)
        for epoch in range(3):
            for number, batch in enumerate(DataLoader(POINTS, 4, shuffle=True)):
                if number % dist.get_world_size() == dist.get_rank():
                    step(batch)
    """,
    "keeps its workers and peeks": """
        loader = DataLoader(POINTS, 4, sampler=sampler, num_workers=2, persistent_workers=True)
        next(iter(loader))
        for epoch in range(3):
            sampler.set_epoch(epoch)
            for batch in loader:
                step(batch)
    """,
    "reads ahead in a thread": """
        import queue, threading
        def produce(batches):
            for batch in loader:
                batches.put(batch)
            batches.put(None)
        for epoch in range(3):
            sampler.set_epoch(epoch)
            threading.Thread(target=produce, args=(batches := queue.Queue(2),), daemon=True).start()
            while (batch := batches.get()) is not None:
                step(batch)
    """,
    "has one endless iterator behind its epochs": """
        class Again:
            def __init__(self, batches):
                self.batches = batches
            def __iter__(self):
                while True:
                    yield from self.batches
        class Endless(DataLoader):
            def __init__(self, *args, **kwargs):
                super().__init__(*args, **kwargs)
                object.__setattr__(self, "batch_sampler", Again(self.batch_sampler))
                self.iterator = super().__iter__()
            def __len__(self):
                return len(self.batch_sampler.batches)
            def __iter__(self):
                for _ in range(len(self)):
                    yield next(self.iterator)
        loader = Endless(POINTS, 4, sampler=DistributedSampler(POINTS, shuffle=False))
        for epoch in range(3):
            for batch in loader:
                step(batch)
    """,
}
BEFORE_THE_LOOP = """
        model, sampler = start(), DistributedSampler(POINTS)
        loader = DataLoader(POINTS, 4, sampler=sampler)
        def step(batch):
            model(batch.cuda()).sum().backward()
"""


@pytest.mark.parametrize("loop", LOOPS)
def test_a_correct_loop_of_any_shape_passes(loop):
    workers = "0,2" if "workers" in loop or "endless" in loop else "0"
    assert check_script(BEFORE_THE_LOOP + LOOPS[loop], workers=workers).is_clean(*COVERAGE, "nondeterministic")


UNEVEN = """
    import contextlib, itertools
    model = start()
    loader = DataLoader(POINTS[:41], 4, sampler=range(41)[dist.get_rank() :: dist.get_world_size()])
    for epoch in range(3):
        with model.join() if "join" in sys.argv else contextlib.nullcontext():
            for batch in itertools.islice(loader, 4 if "stop" in sys.argv else None):
                (model if sys.argv[1:] else model.module)(batch.cuda()).sum().backward()
"""


def test_uneven_ranks_are_no_fault_where_the_loop_evens_them_out():
    check_script(UNEVEN).only("uneven-ranks")
    assert check_script(UNEVEN, arguments=["join"]).is_clean(*COVERAGE)
    stopping = check_script(UNEVEN, arguments=["stop"])
    assert stopping.is_clean("nondeterministic")
    assert stopping.reasons["missing-samples"].startswith("the script stops before the end of an epoch")
    assert "max_batches" not in json.dumps([stopping.reasons, stopping.notes])


LONG = """
    model, rows = start(), torch.arange(100_000.0)[:, None]
    sampler = DistributedSampler(rows, seed=100 * dist.get_rank() * len(sys.argv[1:]))
    for epoch in range(90):
        sampler.set_epoch(epoch)
        for batch in DataLoader(rows, 8, sampler=sampler):
            model(batch.cuda()).sum().backward()
"""


def test_a_long_epoch_is_listed_without_being_trained_on():
    assert check_script(LONG).is_clean(*COVERAGE, "repeated-epoch")
    check_script(LONG, arguments=["own seeds"]).only("shard-overlap")


NO_LOADER = """
    model, text = start(), torch.arange(100_000.0)
    torch.manual_seed(1337 + dist.get_rank() * len(sys.argv[1:]))
    while True:
        model(text[torch.randint(len(text), (8, 1))].pin_memory().cuda()).sum().backward()
"""


def test_a_script_with_no_loader_is_watched_at_its_models_inputs():
    apart = check_script(NO_LOADER, arguments=["apart"])
    assert apart.is_clean("shard-overlap", "nondeterministic")
    assert "missing-samples" not in apart.passed
    alike = check_script(NO_LOADER)
    assert "manual_seed" in alike.line_of(alike.only("shard-overlap"))


SPAWNING = """
    import torch.multiprocessing as mp

    def train(rank, world_size, seeds):
        dist.init_process_group("nccl", "tcp://127.0.0.1:12355", rank=rank, world_size=world_size)
        model = DistributedDataParallel(torch.nn.Linear(1, 1).to(rank), device_ids=[rank])
        sampler = DistributedSampler(POINTS, seed=seeds[rank])
        for epoch in range(3):
            sampler.set_epoch(epoch)
            for batch in DataLoader(POINTS, 4, sampler=sampler):
                model(batch.to(rank)).sum().backward()

    if __name__ == "__main__":
        os.mkdir("made once")
        how, spread = sys.argv[1], int(sys.argv[2])
        count = 3 if how == "by hand" else torch.cuda.device_count()
        seeds = [spread * rank for rank in range(count)]
        if how == "by hand":
            ranks = [mp.get_context("spawn").Process(target=train, args=(n, count, seeds)) for n in range(count)]
            [rank.start() for rank in ranks]
            [rank.join() for rank in ranks]
        elif count > 1:
            mp.spawn(train, (count, seeds), count)
        else:
            train(0, 1, seeds)
"""


@pytest.mark.parametrize("how", ["mp.spawn", "by hand"])
def test_a_script_is_followed_into_the_ranks_that_it_starts(how):
    result = check_script(SPAWNING, arguments=[how, "0"])
    assert result.is_clean(*COVERAGE, "wrong-pin-device")
    assert ("always starts 3 ranks" in result.notes) == (how == "by hand")


@pytest.mark.parametrize(("how", "options"), [("by hand", []), ("mp.spawn", ["--ranks=2"])])
def test_copies_that_fail_before_they_can_spawn_are_no_crash(how, options):
    script = SPAWNING.replace('os.mkdir("made once")', 'assert os.environ.get("WORLD_SIZE", "1") == "1"')
    assert check_script(script, *options, arguments=[how, "0"]).is_clean(*COVERAGE)


def test_a_fault_or_a_crash_in_a_spawned_rank_shows():
    check_script(SPAWNING, arguments=["mp.spawn", "100"]).only("shard-overlap")
    result = check_script(SPAWNING.replace("seeds[rank]", "seeds[:1][rank]"), arguments=["mp.spawn", "0"])
    assert result.only("crash")["message"].startswith("Rank 1 failed: IndexError")


def test_a_single_process_script_is_not_blamed_for_its_copies():
    result = check_script(
        "os.mkdir('out')\ntorch.manual_seed(0)\nfor epoch in range(2):\n    sum(DataLoader(POINTS, 4, shuffle=True))"
    )
    assert result.is_clean("nondeterministic", "repeated-epoch")
    assert "joins no process group" in result.reasons["shard-overlap"]


def test_a_forgotten_set_epoch_is_an_error_where_workers_shuffle_ahead():
    body = """
        model, loader = start(), DataLoader(POINTS, 4, sampler=DistributedSampler(POINTS), num_workers=2)
        for epoch in range(2):
            for batch in loader:
                model(batch.cuda()).sum().backward()
    """
    assert "set_epoch" in check_script(body, "--ranks=1", workers="2").only("repeated-epoch")["fix"]


def test_a_spawned_worker_finds_the_scripts_classes():
    body = """
        class Rows(list):
            pass
        if __name__ == "__main__":
            sum(DataLoader(Rows(POINTS), 4))
    """
    result = check_script(body, "--ranks=1", "--start=fork,spawn", "--epochs=1", workers="1")
    assert result.is_clean("start-method-dependent")


def test_a_module_runs_as_with_python_m(project, capsys):
    (project / "package").mkdir()
    (project / "package/data.py").write_text("ROWS = range(24)")
    source = "import sys, torch\nfrom .data import ROWS\nassert sys.argv[1:] == ['--seed', '5']\n"
    (project / "package/train.py").write_text(source + "list(torch.utils.data.DataLoader(ROWS, 4))")
    options = ["run", "--profile=quick", "--ranks=1", "--workers=0", "--delays=off"]
    assert main([*options, "-m", "package.train", "--seed", "5"]) == 0
    assert "loader at package/train.py:4" in capsys.readouterr().out
    assert main([*options, "-m", "package.trian"]) == 2
    assert "there is no module 'package.trian'" in capsys.readouterr().err


def test_a_script_that_exits_by_itself_is_quoted():
    quiet = check_script("sys.exit(print('needs eight GPUs'))")
    assert (quiet.status, quiet.passed) == (2, set())
    assert "needs eight GPUs" in quiet.notes
    assert "no such dataset" in "\n".join(check_script("sys.exit('no such dataset')").only("crash")["witness"])


def test_a_call_that_is_not_simulated_is_named_with_its_line():
    result = check_script("model = start()\ngraph = torch.cuda.CUDAGraph()")
    assert (result.status, result.found) == (2, {})
    assert "may not cover `graph = torch.cuda.CUDAGraph()` at " in result.notes


def test_ranks_on_one_random_stream_overlap_though_one_is_ahead():
    def ahead(steps):
        skip = f"    for _ in range({steps} * (dist.get_rank() == 0)):\n        torch.randint(len(text), (8, 1))\n"
        return check_script(NO_LOADER.replace("    while True:\n", skip + "    while True:\n"))

    assert ahead(4).only("shard-overlap")["witness"][1].endswith("from rank 0 (batch 0), rank 1 (batch 4)")
    assert "equally seeded generators" in ahead(4000).reasons["shard-overlap"]


def test_a_split_that_nothing_seeds_differs_between_the_ranks():
    body = """
        model = start()
        if sys.argv[1:]:
            torch.manual_seed(0)
        train, _ = torch.utils.data.random_split(POINTS, [32, 16])
        for batch in DataLoader(train, 2, sampler=DistributedSampler(train)):
            model(batch.cuda()).sum().backward()
    """
    unseeded = check_script(body).found
    assert {name: each["severity"] for name, each in unseeded.items()} == {
        "shard-overlap": "error",
        "nondeterministic": "warning",
    }
    assert "Seed them all alike" in unseeded["shard-overlap"]["fix"]
    assert check_script(body, arguments=["seeded"]).is_clean(*COVERAGE)


@pytest.mark.parametrize("shuffle", [False, True])
def test_training_on_data_that_is_sorted_by_class_needs_a_shuffle(shuffle):
    body = f"""
        torch.manual_seed(0)
        rows = torch.utils.data.TensorDataset(torch.arange(96.0)[:, None], torch.arange(96) // 32)
        model = torch.nn.Linear(1, 3)
        for epoch in range(2):
            for points, labels in DataLoader(rows, 8, shuffle={shuffle}):
                torch.nn.functional.cross_entropy(model(points), labels).backward()
    """
    result = check_script(body, "--ranks=1")
    assert list(result.found) == ([] if shuffle else ["weak-shuffle"])
    assert shuffle or "DataLoader(rows" in result.line_of(result.found["weak-shuffle"])


@pytest.mark.parametrize("asks", [False, True])
def test_copies_that_differ_are_ranks_only_if_they_ask_which_they_are(asks):
    body = f"""
        import contextlib
        start = {'24 * int(os.environ["RANK"])' if asks else 24}
        with contextlib.suppress(FileExistsError):
            open("last.pt", "x").close()
            {"pass" if asks else "start = 0"}
        model = torch.nn.Linear(1, 1)
        for batch in DataLoader(POINTS[start : start + 24], 4):
            model(batch).sum().backward()
    """
    assert {run["ranks"] for run in check_script(body).plain_runs} == ({1, 2} if asks else {1})


STEPS = """
    import itertools, random
    torch.manual_seed(0)
    model, rows, how = torch.nn.Linear(1, 1), list(POINTS), sys.argv[1]
    if how == "shuffled once":
        random.Random(0).shuffle(rows)
    loader = DataLoader(rows, 4, shuffle=how not in ("in order", "shuffled once"))
    def anew():
        while True:
            yield from loader
    batches = anew() if how in ("anew", "shuffled once") else itertools.cycle(list(loader) if "list" in how else loader)
    for step in range(60 if how in ("anew", "shuffled once") else 10**9):
        batch = next(batches)
        for _ in range(2):
            model(batch + torch.randn(1) * ("noisy" in how)).sum().backward()
"""


@pytest.mark.parametrize(
    ("how", "severity"),
    [
        ("anew", None),
        ("cycle", "error"),
        ("list", "warning"),
        ("shuffled once", "warning"),
        ("in order", None),
        ("noisy", "error"),
        ("noisy list", None),
    ],
)
def test_a_script_that_replays_its_first_epoch_is_ended_and_reported(how, severity):
    result = check_script(STEPS, "--ranks=1", arguments=[how])
    expected = {"repeated-epoch": severity} if severity else {}
    assert {name: each["severity"] for name, each in result.found.items()} == expected
    assert ("repeated-epoch" in result.passed) == (how == "anew")


def test_a_replay_beyond_an_epoch_that_is_too_long_to_read_warns():
    finding = check_script(STEPS, "--ranks=1", "--max-batches=6", arguments=["cycle"]).found["repeated-epoch"]
    assert (finding["severity"], "more than one epoch" in finding["message"]) == ("warning", True)


EVERY_STEP = ("--max-batches=48", "--ranks=1")
RANDOM_WINDOWS = """
    torch.manual_seed(0)
    held_out, batches = map(int, sys.argv[1:])
    text, model = torch.randint(5000, (100_000,)), torch.nn.Embedding(5000, 2)
    splits = text[: len(text) - held_out], text[-20_000:]

    def get_batch(tokens):
        return torch.stack([tokens[start : start + 64] for start in torch.randint(len(tokens) - 64, (16,))])

    @torch.no_grad()
    def evaluate():
        return [model(get_batch(split)).mean() for split in splits for _ in range(batches)]

    for step in range(48):
        if step % 24 == 0:
            evaluate()
        model(get_batch(splits[0])).mean().backward()
"""


def test_validation_with_no_loader_is_found_in_windows_that_cover_only_a_part_of_the_text():
    finding = check_script(RANDOM_WINDOWS, *EVERY_STEP, arguments=["0", "10"]).only("shard-overlap")
    assert "tokens in common" in finding["message"]


@pytest.mark.parametrize("batches", ["10", "300"], ids=["both splits are seen", "only the first split is seen"])
def test_an_evaluation_with_no_loader_may_score_the_training_data_too(batches):
    result = check_script(RANDOM_WINDOWS, *EVERY_STEP, arguments=["20000", batches])
    assert result.is_clean()
    assert "may evaluate on its training data too" in result.notes


NOISY = """
    import random

    class Noisy(list):
        def __getitem__(self, index):
            return super().__getitem__(index) + random.random()

    random.seed(0)
    model = torch.nn.Linear(1, 1)
"""


def test_an_evaluation_is_not_compared_after_more_or_less_of_the_training_data():
    body = """
    training, scored = DataLoader(Noisy(torch.arange(200.0)[:, None]), 2), DataLoader(Noisy(-POINTS), 8)
    for epoch in range(2):
        for batch in training:
            model(batch).sum().backward()
    with torch.no_grad():
        print(sum(model(batch).sum() for batch in scored))
    """
    Path("train.py").write_text(HEAD + textwrap.dedent(NOISY + body))
    # Only the plain run goes on to a second epoch once the first has been cut.
    plain = Scenario(epochs=2, steps=1, extra_passes=1, extent=Extent(16))
    report = investigate_script(Script("train.py"), Options(), ["determinism"], [plain, plain.plus(Rerun())])
    assert any("Loader 2 is the evaluation loader" in note for note in report.notes)
    assert not report.findings


def test_workers_that_take_their_seeds_from_an_unseeded_torch_do_not_repeat():
    body = """
    if sys.argv[1:]:
        torch.manual_seed(0)
    for batch in DataLoader(Noisy(POINTS), 8, num_workers=2):
        model(batch).sum().backward()
    """
    finding = check_script(NOISY + body, "--ranks=1", workers="0,2").found["nondeterministic"]
    assert (finding["severity"], finding["scenario"]["workers"]) == ("warning", 2)
    assert check_script(NOISY + body, "--ranks=1", workers="0,2", arguments=["seeded"]).is_clean("nondeterministic")


def test_training_data_in_an_evaluation_with_no_telling_name_is_noted():
    body = """
        model, first, second = torch.nn.Linear(1, 1), DataLoader(POINTS, 8), DataLoader(POINTS[40:], 8)
        torch.manual_seed(0)
        for batch in first:
            model(batch).sum().backward()
        with torch.no_grad():
            print(sum(model(batch).sum() for batch in second))
    """
    result = check_script(body, "--ranks=1")
    assert result.is_clean()
    assert "The evaluation loader has some of the training data" in result.notes


@pytest.mark.parametrize(
    ("short", "severity"),
    [("kept", "error"), ("itertools.cycle(few)", "warning"), ("anew()", None), ("itertools.cycle(as_many)", None)],
)
def test_a_loader_that_is_cycled_beside_a_longer_one_is_replayed(short, severity):
    body = f"""
        import itertools

        def anew():
            while True:
                yield from few

        torch.manual_seed(0)
        model, many = torch.nn.Linear(1, 1), DataLoader(POINTS, 2, shuffle=True)
        few, as_many = DataLoader(HELD_OUT, 4, shuffle=True), DataLoader(HELD_OUT, 1, shuffle=True)
        kept = itertools.cycle(few) if "{short}" == "kept" else None
        for epoch in range(3):
            for one, other in zip({short}, many):
                model(torch.cat([one, other])).sum().backward()
    """
    found = {name: each["severity"] for name, each in check_script(body, "--ranks=1").found.items()}
    assert found == ({"repeated-epoch": severity} if severity else {})
