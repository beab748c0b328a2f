"""The names of findings and of their families, for checking options and tokens.

The checks own these names. They import NumPy, which an idle pytest plugin must not, so they are asked only when needed.
"""

from __future__ import annotations

from repro_loader.scenario.parsing import one_of


def finding_name(value: object) -> str:
    from repro_loader.checks.registry import FINDINGS

    return str(one_of(FINDINGS)(value))


def finding_or_family_name(value: object) -> str:
    from repro_loader.checks.registry import FAMILIES, FINDINGS

    return str(one_of([*FAMILIES, *FINDINGS])(value))
