"""The hooks that pytest loads."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pytest
from pytest_repro_loader import settings, summary

if TYPE_CHECKING:
    from pytest_repro_loader.fixture import Repro

pytest_addoption = settings.add_options


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(summary.Summary(), "repro-loader-summary")
    settings.configure(config)


def pytest_report_header(config: pytest.Config) -> str | None:
    if not config.getoption("repro_loader"):
        return None
    options = settings.options_of(config)
    return f"repro-loader: profile {options['profile']}, --repro-loader-seed={options['seed']}"


# Hypothesis objects to function-scoped fixtures, and this one keeps nothing from one example to the next.
@pytest.fixture(scope="session")
def repro(pytestconfig: pytest.Config) -> Repro:
    """Check data pipelines: `repro.check(build)`, or one of the `repro.assert_*` methods."""
    from pytest_repro_loader.fixture import Repro

    return Repro(settings.options_of(pytestconfig), summary.of(pytestconfig).add)
