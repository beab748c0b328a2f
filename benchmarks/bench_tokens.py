"""Coverage on tokens: what it finds in real text, whether it accuses correct pipelines, and what aligning costs.

The text is the documentation strings of Python and of the installed NumPy and torch, through GPT-2's tokenizer.
"""

from __future__ import annotations

import re
import sys
import sysconfig
import tempfile
import tracemalloc
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from repro_loader import CheckFailed, assert_sharded, check
from repro_loader.history.values.text import Text
from repro_loader.ledger.alignment import Alignment, run_length_for

from ._measure import MB, against, timed
from ._text_pipelines import END, Recipe, correct, planted

SEEDS, PIPELINES = 20, 100


def real_documents(tokens: int) -> list[list[int]]:
    from tokenizers import Tokenizer

    tokenizer, documents, total = Tokenizer.from_pretrained("openai-community/gpt2"), [], 0
    packages = [Path(find_spec(name).origin).parent for name in ("numpy", "torch")]
    files = [
        *sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")),
        *(f for p in packages for f in sorted(p.rglob("*.py"))),
    ]
    for file in files:
        if total >= tokens:
            break
        for text in re.findall(r'(?s):\n\s*r?"""(.*?)"""', file.read_text("utf-8")):
            if len(text) > 100:
                documents.append([*tokenizer.encode(" ".join(text.split())).ids, END])
                total += len(documents[-1])
    return documents


def planted_faults(documents: list[list[int]]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        np.save(path := f"{folder}/tokens.npy", np.concatenate(documents)[: 10**6])
        for fault, name in (("overlap", "shard-overlap"), ("loss", "missing-samples")):
            found = 0
            for seed in range(SEEDS):
                try:
                    options = {"ranks": (1, 2), "workers": 0, "epochs": 1, "seeding": "same", "seed": seed}
                    assert_sharded(partial(planted, path, fault), profile="quick", **options)
                except CheckFailed as failure:
                    found += any(each.name == name and "tokens" in each.message for each in failure.report.findings)
            print(f"a planted {fault} of 1% in 10^6 tokens: found with {found} of {SEEDS} seeds (target at least 19)")


def correct_pipelines(documents: list[list[int]]) -> None:
    accused, passed = 0, {"shard-overlap": 0, "missing-samples": 0}
    for number in range(PIPELINES):
        own = documents[40 * number :][:120]
        recipe = Recipe.drawn(number)
        report = check(partial(correct, [*own, *own[::12]], recipe), profile="quick", seed=number, delays="off")
        accused += bool(report.findings)
        for each in report.checks:
            if each.name in passed:
                passed[each.name] += each.status == "passed"
        for finding in report.findings:
            print(f"  {number}, {recipe}: {finding.name}: {finding.message}", flush=True)
    print(f"{PIPELINES} correct pipelines: {accused} with a finding (target 0); passed: {passed}")


def scaling() -> None:
    """There are not 10^7 tokens of real text at hand, so these follow Zipf's law."""
    rng = np.random.default_rng(0)
    for size in (10**6, 10**7):
        tokens = (rng.zipf(1.2, size) % 50_000).astype(np.uint16)
        reference = Text(tokens, np.full(size // 1000, 1000))
        delivered = Text(rng.permutation(np.roll(tokens, 123).reshape(-1, 500)).ravel(), np.full(size // 500, 500))

        def align(reference: Text = reference, delivered: Text = delivered) -> None:
            alignment = Alignment(reference, delivered, run_length_for(reference, 500))
            assert alignment.lost < 1000
            assert not alignment.repeats()

        seconds = timed(align)
        tracemalloc.start()
        align()
        peak = (tracemalloc.get_traced_memory()[1] + 2 * tokens.nbytes) / MB
        tracemalloc.stop()
        print(
            f"aligning {size:,} tokens: {seconds:.2f} s ({against(seconds, 10)}), {peak:.0f} MB ({against(peak, 500)})"
        )


if __name__ == "__main__":
    parts = sys.argv[1:] or ["scaling", "planted", "correct"]
    if "scaling" in parts:
        scaling()
    real = real_documents(10**6) if parts != ["scaling"] else []
    if "planted" in parts:
        planted_faults(real)
    if "correct" in parts:
        correct_pipelines(real)
