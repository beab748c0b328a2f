"""The examples that `explain` and the docs show are true: each broken one trips its finding, and its twin does not."""

import re
import subprocess
import sys
from importlib import import_module, resources
from pathlib import Path

import pytest

from repro_loader import UsageError
from repro_loader.checks.registry import FAMILY_OF, FINDINGS
from repro_loader.report.explain import explain, findings_page
from repro_loader.report.finding import finding_lines
from repro_loader.search.checking import investigate
from repro_loader.search.scripts import investigate_script
from repro_loader.settings.names import FAMILIES
from repro_loader.settings.options import Options
from repro_loader.settings.script import Script

# Patterns for the message, and for the witness with its location.
EXPECTED = {
    "unpicklable": (r"dataset\.transform cannot be pickled", "lambda"),
    "crash": ("stack expects each tensor to be equal size", "torch.stack"),
    "hang": ("No process made progress", r"hang\.py.* in __getitem__"),
    "nondeterministic": ("OS entropy", "rank 0, epoch 0, batch 0"),
    "timing-dependent": ("several workers|delays", "field 'difficulty'"),
    "start-method-dependent": ("fork and spawn", r"batch 0 \(worker 0\)"),
    "worker-count-dependent": ("changes with the worker count", "0 workers: .*\n.*2 workers: "),
    "world-size-dependent": ("changes with the rank count", "1 rank: .*\n.*2 ranks: "),
    "duplicate-randomness": (r"Two workers .* numpy\.random\.Generator", "worker 0 .* worker 1 "),
    "repeated-epoch": ("Epoch 1 .* order as epoch 0", r"torch\.Generator"),
    "seed-ignored": (r"torch\.Generator, yet another seed", "seeds 0 and 1009"),
    "global-rng-clobbered": ("global generator of torch", r"global_rng_clobbered\.py:\d+"),
    "shard-overlap": ("72 deliveries are repeats", "sample 0 came from .*worker 0 .*worker 1"),
    "missing-samples": ("36 of the 72", "never delivered"),
    "skewed-mixture": ("depart from the declared mixture", "code: 0% instead of 30%"),
    "uneven-ranks": ("different numbers of batches", "rank 0: 4, rank 1: 3"),
    "replica-mismatch": ("Ranks 0 and 1", "rank 0: .*\n.*rank 1: "),
    "wrong-length": ("says 12, but rank 0 gets 6", "^$"),
    "broken-invariant": (r"fails for \d+ batches", r"batch 0: AssertionError: cat-01\.jpg has the label 1"),
    "weak-shuffle": ("keep their members", "12 of 12 batches .* a true shuffle would give 0"),
    "dominant-sample": ("100% of the stream is made up of 2 samples", r"sample \d comes \d+ times"),
    "misaligned-batch": ("field '1' of the samples comes in another order", "the sample has: .*\n.*the row has: "),
    "substituted-sample": ("12 of 48 samples", r"OSError: cannot identify 1\.webp\n.*\nin its place came sample 2"),
    "unpaired-augmentation": ("draws come from the global torch", r"unpaired_augmentation\.py:\d+"),
    "wrong-label-shift": ("the token after the next", r"input .*\ntarget .*\n.*wrong_label_shift\.py:\d+"),
    "loss-on-padding": (r"\d+ of \d+ targets .* are on padding", r"target .* 1 +0 +0"),
    "end-never-trained": ("The token 1 closes 48 samples", r"end_never_trained\.py:\d+"),
    "nothing-to-learn": ("48 of 48 rows have no target", "target( +-)+\n"),
    "doubled-special-token": ("48 of 48 rows begin with 2 twice", "input +2 +2 +10"),
    "attention-crosses-documents": ("In 12 of 12 rows .* positions restart", "input .* 1 +11"),
    "dropped-field": ("'picture' never reaches the model", "no gradient: of_picture"),
    "ungathered-evaluation": ("nothing brings their results together", "rank 0 has 6 batches"),
    "lock-overlap": ("inside section 'tape'", "holding no lock"),
    "lock-not-shared": ("each holder has a lock of its own", r"threading lock made at .*lock_not_shared\.py"),
    "lock-order": ("opposite orders", r"takes env\.lock\(index\) while holding env\.lock\(cache\)"),
    "wrong-pin-device": ("Rank 1 pins memory with device 0", "device 0 instead of 1"),
    "not-pinned": ("arrives unpinned", "not pinned: tokens"),
    "cuda-in-worker": ("A worker copies to the device", r"cuda_in_worker\.py:\d+"),
    "mutated-source": (r"dataset\.records\[0\]\['width'\]", "field 'width'"),
    "reused-buffer": ("overwritten before its batch is collated", "rank 0"),
    "shared-handle": (r"dataset\.descriptor", "inherited"),
    "resume-mismatch": (r"repeats \d+ samples", r"epoch 0, batch \d+"),
    "leak": ("descriptors grows", r"leak\.py"),
    "memory-per-worker": ("worker", r"\d+ MB"),
}

# The least that shows each finding, where the quick profile does not.
EFFORT = {
    **{name: {"ranks": 1, "workers": 0} for name in FAMILIES["supervision"]},
    "ungathered-evaluation": {"workers": 0},
    "start-method-dependent": {"ranks": 1, "workers": 1, "start": "fork,spawn"},
    "seed-ignored": {"profile": "standard", "ranks": 1, "workers": 0, "start": "fork"},
    "memory-per-worker": {"profile": "standard", "ranks": 1, "workers": (1, 3), "start": "fork"},
}

# A section that no shared lock guards is also entered by two at once, when the harness stalls one of them.
COMPANIONS = {"lock-overlap": "lock-not-shared", "lock-not-shared": "lock-overlap"}


# Which run shows these first is a matter of luck, so `report/test_text.py` keeps their texts.
RACES = ("timing-dependent", "lock-overlap")
# The numbers in these change with the run, the machine or the version of torch.
UNSTEADY = {"crash", "hang", "nondeterministic", "cuda-in-worker", "shared-handle", "leak", "memory-per-worker"}
UNSTEADY |= {"lock-not-shared", "lock-order", "duplicate-randomness"}


def steady_text(finding):
    text = re.sub(r"rl1\.\S+", "TOKEN", re.sub(r"\S*repro_loader/examples/", "", str(finding)))
    text = re.sub(
        r"(AttributeError|\S*PicklingError): Can't .*", "THE ERROR OF PICKLE", text
    )  # each Python has its own
    return re.sub(r"-?\d[\d.]*(e-\d+)?", "N", text) if finding.name in UNSTEADY else text


def check_example(name, function, **options):
    module = import_module(f"repro_loader.examples.{name.replace('-', '_')}")
    options = {"profile": "quick", **EFFORT.get(name, {}), **getattr(module, "OPTIONS", {}), **options}
    if not hasattr(module, function):
        return investigate_script(Script(module.__file__, (function,)), Options.parse(options), [FAMILY_OF[name]])
    return investigate(getattr(module, function), Options.parse(options), [FAMILY_OF[name]])


@pytest.mark.parametrize("name", FAMILY_OF)
def test_broken_example_trips_its_finding(name, snapshot):
    report = check_example(name, "broken", timeout=3 if name == "hang" else None)
    findings = [finding for finding in report.findings if finding.name != COMPANIONS.get(name)]
    assert [finding.name for finding in findings] == [name], str(report)
    message, witness = EXPECTED[name]
    assert re.search(message, findings[0].message)
    assert re.search(witness, "\n".join([*findings[0].witness, findings[0].location]))
    assert len(list(finding_lines(findings[0], width=100))) <= 15
    if name not in RACES:
        assert steady_text(findings[0]) == snapshot


@pytest.mark.parametrize("name", FAMILY_OF)
def test_fixed_example_passes(name):
    report = check_example(name, "fixed")
    assert not report.findings, str(report)
    assert [check.status for check in report.checks if check.name == name] == ["passed"], str(report)


def test_every_example_belongs_to_a_finding():
    files = {file.name for file in resources.files("repro_loader.examples").iterdir() if file.is_file()}
    assert files == {"__init__.py", *(f"{name.replace('-', '_')}.py" for name in FAMILY_OF)}


@pytest.mark.parametrize("name", FAMILY_OF)
def test_explanation_has_meaning_fix_example_and_ways_to_allow(name):
    words = " ".join(explain(name).split())
    ways = (f"--allow {name}", f'allow=["{name}"]', f'allow = ["{name}"]')
    code = ("def main(",) if name == "ungathered-evaluation" else ("def broken(env: Env)", "def fixed(env: Env)")
    for part in (FINDINGS[name].meaning, FINDINGS[name].fix, *code, *ways):
        assert part in words


def test_explanation_gives_the_severity_and_what_softens_it():
    assert "Severity: warning." in explain("seed-ignored")
    assert "Severity: error." in explain("timing-dependent")
    assert "- a warning if the loader has `in_order=False`" in explain("timing-dependent")


def test_unknown_name_suggests_the_nearest():
    with pytest.raises(UsageError, match=r"unknown finding 'shard_overlap'; did you mean 'shard-overlap'\?"):
        explain("shard_overlap")


def test_explaining_does_not_import_torch():
    code = "import sys, repro_loader.report.explain as module; module.findings_page(); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_findings_page_is_current():
    page = Path(__file__).parents[1] / "docs" / "findings.md"
    advice = "run: python -m repro_loader.report.explain > docs/findings.md"
    assert page.read_text("utf-8") == findings_page() + "\n", advice
