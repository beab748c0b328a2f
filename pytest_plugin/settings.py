"""The plugin's options: the command line over `[tool.repro-loader]` over the defaults."""

from __future__ import annotations

import secrets
from typing import Any

import pytest

from repro_loader.errors import UsageError
from repro_loader.scenario.options import Options, flags

_OPTIONS = pytest.StashKey[dict[str, Any]]()
_SEEDS = 10_000  # small, because pipelines multiply a seed and NumPy takes only 32 bits


def add_options(parser: pytest.Parser) -> None:
    group = parser.getgroup("repro-loader", "checks of PyTorch data loading")
    group.addoption("--repro-loader", action="store_true", help="use the standard profile and a new seed for each run")
    for name, keywords in flags().items():
        group.addoption(f"--repro-loader-{name}", **keywords)


def _given(config: pytest.Config) -> dict[str, Any]:
    names = [name.replace("-", "_") for name in flags()]
    return {name: value for name in names if (value := config.getoption(f"repro_loader_{name}")) is not None}


def configure(config: pytest.Config) -> None:
    if config.getoption("repro_loader") or _given(config):
        options_of(config)  # a bad value should stop the run before any test
    if config.pluginmanager.hasplugin("xdist"):
        config.pluginmanager.register(_SeedForWorkers())


def options_of(config: pytest.Config) -> dict[str, Any]:
    """Return the options that every check of this pytest run starts from."""
    if _OPTIONS not in config.stash:
        from repro_loader.scenario.config import read_config

        enabled = config.getoption("repro_loader")
        seed = getattr(config, "workerinput", {}).get("repro_loader_seed", secrets.randbelow(_SEEDS) if enabled else 0)
        try:
            options = {"profile": "standard" if enabled else "quick", "seed": seed}
            options |= read_config(config.rootpath) | _given(config)
            Options.parse(options)
        except UsageError as error:
            raise pytest.UsageError(f"repro-loader: {error}") from None
        config.stash[_OPTIONS] = options
    return config.stash[_OPTIONS]


class _SeedForWorkers:
    def pytest_configure_node(self, node: Any) -> None:
        if _OPTIONS in node.config.stash:
            node.workerinput["repro_loader_seed"] = node.config.stash[_OPTIONS]["seed"]
