"""Pipelines written without sight of the checks, in the styles of training code. The verdicts are model-labelled."""

import io
import tarfile
from pathlib import Path
from typing import NamedTuple

import pytest

import repro_loader

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
REPORTED = HERE / "unfamiliar_reported.py"
QUICK = {"profile": "quick"}
FORKED = {"start": "fork", "workers": (0, 2)}


class Broken(NamedTuple):
    module: str
    finding: str
    options: dict = QUICK
    may_also: tuple[str, ...] = ()


BROKEN = {
    "speech_effects": Broken("media", "duplicate-randomness"),
    "box_conversion": Broken("media", "mutated-source"),
    "lazy_tar": Broken("media", "shared-handle"),
    "synchronized_decoder": Broken(
        "media",
        "lock-not-shared",
        {**QUICK, "sections": "unfamiliar_media.HardwareDecoder.decode"},
        may_also=("lock-overlap",),
    ),
    "sparse_batch": Broken("media", "not-pinned"),
    # Its buckets are cut into batches once, and only those are shuffled.
    "length_buckets": Broken("sequences", "repeated-epoch", {**QUICK, "allow": "weak-shuffle"}),
    "token_budget": Broken("sequences", "uneven-ranks"),
    "token_windows": Broken("sequences", "shard-overlap", {**QUICK, "key": lambda batch: batch["x"][:, 0].tolist()}),
    "packed_documents": Broken("sequences", "resume-mismatch"),
    "hashed_features": Broken("sequences", "nondeterministic", {**FORKED, "ranks": 1}),
}

# Modelled on public bug reports. Only their authors could know the first five to be wrong, so those have an invariant.
ONE_RANK = {**QUICK, "ranks": 1, "workers": 0}
BROKEN |= {
    name: Broken("reported", "broken-invariant", {**ONE_RANK, "invariant": f"{REPORTED}:{name}_invariant"})
    for name in (
        "images_shuffled_without_poses",
        "flip_result_discarded",
        "swapped_pairs_invert_labels",
        "split_positions_used_as_rows",
        "validation_erases_augmentation",
    )
}
BROKEN |= {
    "buffer_overwrites_its_source": Broken(
        "reported", "missing-samples", {**ONE_RANK, "source": f"{HERE}/unfamiliar_reported.py:make_numbered_rows"}
    ),
    "ranks_cycle_at_different_steps": Broken("reported", "shard-overlap", {**QUICK, "workers": 0}),
    "skipping_resets_the_epoch": Broken("reported", "resume-mismatch", ONE_RANK),
    "shuffle_buffer_not_saved": Broken("reported", "resume-mismatch", ONE_RANK),
}

INNOCENT = {
    "cross_validation": FORKED,
    "tile_cache": FORKED,
    "positioned_reads": FORKED,
    "telemetry": FORKED,
    "class_balanced": FORKED,
    "agreed_shuffle": FORKED,
    "paired_crops": FORKED,
    "mixup_scratch": FORKED,
    "endless_steps": {**FORKED, "max_batches": 30},
    "threaded_fetch": FORKED,
}


@pytest.fixture(scope="module")
def check(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unfamiliar")
    (folder / "records.bin").write_bytes(bytes(range(192)))
    with tarfile.open(folder / "images.tar", "w") as archive:
        for index in range(24):
            member = tarfile.TarInfo(f"{index:03d}.raw")
            member.size = 4096
            archive.addfile(member, io.BytesIO(bytes([index]) * member.size))

    def run(module, function, options):
        return repro_loader.check(f"{HERE}/unfamiliar_{module}.py:{function}", setup=lambda: folder, **options)

    return run


@pytest.mark.parametrize("name", BROKEN)
def test_broken_pipeline_gets_its_finding(check, name):
    case = BROKEN[name]
    report = check(case.module, name, case.options)
    found = [(finding.name, finding.severity) for finding in report.findings if finding.name not in case.may_also]
    assert found == [(case.finding, "error")], str(report)


@pytest.mark.parametrize("name", BROKEN)
def test_twin_passes_the_same_check(check, name):
    case = BROKEN[name]
    report = check(case.module, f"{name}_twin", case.options)
    assert not report.findings, str(report)
    assert (case.finding, "passed") in [(each.name, each.status) for each in report.checks], str(report)


@pytest.mark.parametrize("twin", ["", "_twin"])
def test_an_epoch_that_a_resume_may_skip_gets_a_note(check, twin):
    report = check("reported", f"boundary_resume_skips_an_epoch{twin}", {**FORKED, "ranks": 1, "workers": 0})
    assert not report.findings, str(report)
    assert any("would lose that epoch" in note for note in report.notes) == (not twin)


@pytest.mark.parametrize("name", INNOCENT)
def test_innocent_pipeline_has_no_finding(check, name):
    report = check("innocent", name, INNOCENT[name])
    assert not report.findings, str(report)
    assert any(trace.completed and trace.workers for trace in report.traces), str(report)
