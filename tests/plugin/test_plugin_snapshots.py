import json
import os

import pytest
from pytest_repro_loader.snapshots import path_of

from repro_loader import UsageError
from repro_loader.testing._snapshot_file import Row, Snapshot

UPDATE = "--repro-loader-update-snapshots"

PIPELINE = """
import numpy, torch

def test_old(repro):
    repro.snapshot(lambda: [{"x": torch.arange(3), "y": numpy.ones(2, "<f4"), "name": "first"}], epochs=1)

test_damaged = test_future = test_old
"""
FORMAT_1 = """{
  "format": 1,
  "settings": {"epochs": 1, "max_batches": 2000, "ranks": 1, "seed": 0, "seeding": "same", "start": "fork", "workers": 0},
  "versions": {"numpy": "1.0", "python": "3.0.0", "torch": "1.0"},
  "batches": [
    {"epoch": 0, "rank": 0, "first": 0, "last": 0, "fields": {"x": "bfba35816f1e9510", "y": "ad92fb74ac90e3d9", "name": "7366658f7f0bcd9c"}}
  ]
}
"""  # noqa: E501


def test_a_snapshot_that_is_nested_too_deeply_cannot_be_read(tmp_path):
    (path := tmp_path / "deep.json").write_text("[" * 100_000)
    with pytest.raises(UsageError, match="cannot be read"):
        Snapshot.read(path)


def test_ids_that_differ_only_in_case_get_files_of_their_own_and_a_stored_file_keeps_its_name(pytester):
    file = pytester.makepyfile(
        "import pytest\n@pytest.mark.parametrize('mode', ['rgb', 'RGB', 'L'])\ndef test(mode): 0"
    )
    items, _ = pytester.inline_genitems(file, "-p", "no:randomly")
    lower, upper, alone = paths = [path_of(item, "") for item in items]
    assert (len({path.name.lower() for path in paths}), alone.name) == (3, "test[L].json")
    lower.parent.mkdir(parents=True)
    (stored := upper.with_name("test[RGB].json")).touch()
    items[0].session.items[:] = items[:1]
    assert [path_of(item, "") for item in items] == [lower, stored, alone]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.slow
def test_life_of_a_snapshot(pytester, monkeypatch, suite, run):
    suite("stored")
    folder = pytester.path / "__repro_snapshots__" / "test_stored"
    first = run()
    first.assert_outcomes(passed=5)
    assert first.summary.count("stored for the first time") == len(contents(folder)) == 4
    assert len((folder / "test_late.json").read_text().splitlines()) < 80
    early = folder / "test_early.json"
    stored = json.loads(early.read_text())
    assert {"python", "torch", "numpy"} <= set(stored["versions"])
    assert "pytest" not in stored["versions"]
    assert "rich" in json.loads(next(folder.glob("test_shuffled.a_b___-*.json")).read_text())["versions"]
    early.write_text(json.dumps({**stored, "versions": {**stored["versions"], "torch": "1.0"}}))
    before = contents(folder)

    monkeypatch.setenv("CHANGED", "1")
    changed = run("--repro-loader", "--repro-loader-epochs=1")  # neither the new seed nor the option may matter
    assert changed.failed == {"test_early", "test_late", "test_shorter"}
    assert "epoch 0, rank 0, batch 2: field 'x' differs, now [0.5, 4, 1.5, 6]" in changed.failure("test_early")
    assert "torch was 1.0 and is now" in changed.failure("test_early")
    assert "batches 64 to 99: field 'x' differs" in changed.failure("test_late")
    assert "no setting or library version has changed" in changed.failure("test_late")
    assert "the number of batches was 4 and is now 3" in changed.failure("test_shorter")
    assert contents(folder) == before

    run(UPDATE, "-k", "early or shuffled").assert_outcomes(passed=2)
    assert [name for name, text in contents(folder).items() if text != before[name]] == ["test_early.json"]
    (folder / "test_late.json").unlink()
    monkeypatch.setenv("CI", "true")
    on_ci = run("-k", "early or late")
    assert on_ci.failed == {"test_late"}
    assert f"is missing; store it with {UPDATE}" in on_ci.failure("test_late")
    assert not (folder / "test_late.json").exists()


def test_stored_files(pytester, run):
    pytester.makepyfile(test_files=PIPELINE)
    folder = pytester.path / "__repro_snapshots__" / "test_files"
    folder.mkdir(parents=True)
    (folder / "test_old.json").write_text(FORMAT_1, "utf-8-sig", newline="\r\n")
    (folder / "test_damaged.json").write_text(f"<<<<<<< HEAD\n{FORMAT_1}")
    (folder / "test_future.json").write_text('{"format": 3}')
    before = contents(folder)
    result = run()
    result.assert_outcomes(passed=1, failed=2)
    assert "test_damaged.json cannot be read" in result.failure("test_damaged")
    assert "has format 3, and this version reads" in result.failure("test_future")
    assert contents(folder) == before


def test_interrupted_write_keeps_the_old_file(tmp_path, monkeypatch):
    path, old = tmp_path / "snapshot.json", Snapshot({}, {}, [Row(0, 0, 0, 0, {"\udc80 é\n": "1"})])
    old.write(path)

    def full_disk(file, text, *args, **kwargs):
        file.write_bytes(text[:10].encode())
        raise OSError(28, os.strerror(28))

    monkeypatch.setattr(type(path), "write_text", full_disk)
    with pytest.raises(OSError, match="space"):
        Snapshot({}, {}, []).write(path)
    assert Snapshot.read(path) == old
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("text", ["", "[]", '{"format": 1}', '{"format": 1, "batches": [{"epoch": null}]}'])
def test_damaged_file(tmp_path, text):
    (path := tmp_path / "snapshot.json").write_text(text)
    with pytest.raises(UsageError, match="cannot be read"):
        Snapshot.read(path)
