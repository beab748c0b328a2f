import pytest


@pytest.fixture(autouse=True)
def platform_that_forks(monkeypatch):
    """The simulated runs are those of Linux, wherever the tests run."""
    monkeypatch.setattr("repro_loader.settings.scenario.USUAL_START", "fork")
    monkeypatch.setattr("repro_loader.checks.locks.USUAL_START", "fork")
    monkeypatch.setattr("repro_loader.checks.determinism.reruns.START_METHODS", ("fork", "spawn", "forkserver"))
