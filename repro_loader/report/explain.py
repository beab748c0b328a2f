"""Explain findings, for `repro-loader explain` and for the docs, from the catalog, the verdict tables and the examples.

`python -m repro_loader.report.explain > docs/findings.md` writes the page.
"""

from __future__ import annotations

import ast
import textwrap
from collections.abc import Sequence
from importlib import resources
from typing import NamedTuple

from repro_loader.checks.verdict import CIRCUMSTANCES, FOLDS, WARNINGS
from repro_loader.errors import UsageError
from repro_loader.report.catalog import CATALOG
from repro_loader.scenario.names import FAMILIES, FAMILY_OF
from repro_loader.scenario.parsing import did_you_mean

WIDTH = 120  # that of the examples' code


class Softener(NamedTuple):
    findings: tuple[str, ...]  # empty where it can apply to any
    condition: str


_COUNT_DEPENDENT = ("worker-count-dependent", "world-size-dependent")

# When each of the verdict's circumstances holds. The severity that it gives is the verdict's to say.
SOFTENERS = {
    "textbook": Softener(
        (*_COUNT_DEPENDENT, "duplicate-randomness"),
        "the draws come from the global generators, as torch seeds them in workers and the harness in ranks",
    ),
    "habit": Softener(("nondeterministic",), "later epochs change only after an early `break` or a stray `next()`"),
    "worker-order": Softener(("worker-count-dependent",), "only the order of the samples changes"),
    "rank-order": Softener(("world-size-dependent",), "only the order of the samples changes"),
    "needs-same-seeding": Softener((), "it goes away with all ranks seeded alike, and you did not choose `seeding`"),
    "needs-per-rank-seeding": Softener((), "it goes away with ranks seeded apart, and you did not choose `seeding`"),
    "ranks-seeded-alike": Softener(("duplicate-randomness",), "only ranks share a stream, from equal seeds of yours"),
    "directory-order": Softener(("nondeterministic",), "the only source is the order of a directory listing"),
    "out-of-order": Softener(("timing-dependent",), "the loader has `in_order=False`"),
    "shuffled-once": Softener(("repeated-epoch",), "the data is shuffled once, when it is built"),
    "fixed-noise": Softener(("repeated-epoch",), "the order is unshuffled and the noise depends on the index alone"),
    "discovered": Softener(("unpicklable",), "the loader was discovered in a test, not handed to a check"),
    "unseen-lock": Softener(("lock-not-shared",), "no lock was seen, yet a forced stall gave no overlap"),
    "partial-batches": Softener(("wrong-length",), "a stream's one partial batch per worker explains the difference"),
    "exact-coverage": Softener(("uneven-ranks",), 'you asked for `coverage="exact"`'),
    "same-tail": Softener(("missing-samples",), "a shuffled pipeline drops the same tail in every epoch"),
    "re-augmented": Softener(("resume-mismatch",), "the right samples arrive, with other augmentation"),
    "empty-pass": Softener(("resume-mismatch",), "a resume at the end of an epoch gives one empty pass"),
    "library-state": Softener(("resume-mismatch",), "the state is that of a library's dataset or sampler"),
}


def explain(name: str) -> str:
    """Return the finding's meaning, severity, fix and example, and how to allow it, as text for a terminal."""
    if name not in FAMILY_OF:
        raise UsageError(f"unknown finding {name!r}; {did_you_mean(name, FAMILY_OF)}")
    story, code = _example(name)
    return _paragraphs(
        _fill(f"{name}: {CATALOG[name].meaning}"),
        _severity(name),
        _fill(f"Fix: {CATALOG[name].fix}"),
        _fill(f"Example: {story}"),
        textwrap.indent(code, "    "),
        "To allow it:",
        textwrap.indent(_ways_to_allow(name), "    "),
    )


def findings_page() -> str:
    """Return the text of docs/findings.md."""
    index = [(_link(name), _usual_severity(name), CATALOG[name].meaning) for name in FAMILY_OF]
    folds = [(_link(cause), ", ".join(map(_link, folded))) for cause, folded in FOLDS.items()]
    return _paragraphs(
        "# Findings",
        "<!-- Made by `python -m repro_loader.report.explain > docs/findings.md`. Edit its sources, not this page. -->",
        "`repro-loader explain NAME` prints one entry of this page.",
        _table(("Finding", "Usually", "Meaning"), index),
        "## Severity",
        _fill(
            "An error fails the check, a warning is only reported, and a note is not a finding. `strict` turns "
            "warnings, and the notes named on this page, into errors. Besides what its own entry lists, a finding is:"
        ),
        "\n".join(_softened(key) for key, softener in SOFTENERS.items() if not softener.findings),
        "## Allowing a finding",
        "An allowed finding moves to the report's `allowed` list, and does not fail the check.",
        f"```text\n{_ways_to_allow('seed-ignored')}\n```",
        "## One cause, one finding",
        _fill(
            "A finding that is only the consequence of another is folded into it. Earlier rows win. An error is never "
            "folded into a warning or into an allowed finding."
        ),
        _table(("Cause", "What is folded into it"), folds),
        "## Running an example",
        "Each example is a module of `repro_loader.examples`. Where it has `OPTIONS`, pass those as well.",
        "```sh\nrepro-loader check repro_loader.examples.shard_overlap:broken\n```",
        *(_paragraphs(f"## {family.capitalize()}", *map(_entry, names)) for family, names in FAMILIES.items()),
    )


def _entry(name: str) -> str:
    story, code = _example(name)
    return _paragraphs(
        f"### {name}",
        _fill(CATALOG[name].meaning),
        _severity(name),
        _fill(f"**Fix.** {_escape_dunders(CATALOG[name].fix)}"),
        _fill(f"**Example.** {story}"),
        f"```python\n{code}\n```",
    )


def _example(name: str) -> tuple[str, str]:
    """Return the example's docstring and its code. It is read, not imported, since it would import torch."""
    source = resources.files("repro_loader.examples").joinpath(f"{name.replace('-', '_')}.py").read_text("utf-8")
    module = ast.parse(source)
    code = "\n".join(source.splitlines()[module.body[0].end_lineno :])
    return ast.get_docstring(module) or "", code.strip()


def _usual_severity(name: str) -> str:
    return "warning" if name in WARNINGS else "error"


def _severity(name: str) -> str:
    softened = [_softened(key) for key, softener in SOFTENERS.items() if name in softener.findings]
    usual = f"Severity: {_usual_severity(name)}."
    return "\n".join([f"{usual} Unless `strict` is set, it is:", *softened]) if softened else usual


def _softened(circumstance: str) -> str:
    return _fill(f"- a {CIRCUMSTANCES[circumstance][0]} if {SOFTENERS[circumstance].condition}", indent="  ")


def _ways_to_allow(name: str) -> str:
    ways = {
        "command line": f"--allow {name}",
        "pytest": f"--repro-loader-allow {name}",
        "keyword": f'check(build, allow=["{name}"])',
        "pyproject.toml": f'allow = ["{name}"]  # under [tool.repro-loader]',
    }
    return "\n".join(f"{place:<16}{spelling}" for place, spelling in ways.items())


def _escape_dunders(prose: str) -> str:
    """Markdown would show `__len__` as a bold "len"."""
    return prose.replace("__", r"\_\_")


def _link(name: str) -> str:
    return f"[`{name}`](#{name})"


def _table(header: tuple[str, ...], rows: Sequence[tuple[str, ...]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ("---",) * len(header), *rows))


def _fill(prose: str, indent: str = "") -> str:
    return textwrap.fill(prose, WIDTH, subsequent_indent=indent, break_on_hyphens=False)


def _paragraphs(*parts: str) -> str:
    return "\n\n".join(parts)


if __name__ == "__main__":
    print(findings_page())
