"""The fixtures. Those that keep no state have session scope, because Hypothesis objects to function scope."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

from . import settings
from .recorder import RECORDER

if TYPE_CHECKING:
    from repro_loader import Scenario
    from repro_loader.reference import SharedLock
    from repro_loader.testing import SeededDelay, SimulatedDevices

    from .fixture import Repro


@pytest.fixture(scope="session")
def repro(pytestconfig: pytest.Config) -> Repro:
    """Check data pipelines: `repro.check(build)`, the `repro.assert_*` methods, `fuzz`, `record`, `run`, `snapshot`."""
    from .fixture import Repro

    return Repro(pytestconfig)


@pytest.fixture(scope="session")
def repro_scenario(request: pytest.FixtureRequest) -> Scenario:
    """Run the test once for each scenario of the matrix. Pass it to `repro.record` or `repro.run`."""
    if not hasattr(request, "param"):
        pytest.fail("repro_scenario must be an argument of the test or of one of its fixtures", pytrace=False)
    scenario: Scenario = request.param
    return scenario


@pytest.fixture(scope="session")
def repro_delay(pytestconfig: pytest.Config) -> SeededDelay:
    """Call `repro_delay(key)` to sleep for 1 to 3 ms, fixed by the run's seed, the rank, the worker and the key."""
    from repro_loader.testing import SeededDelay

    return SeededDelay(settings.options_of(pytestconfig)["seed"])


@pytest.fixture
def repro_lock(pytestconfig: pytest.Config, tmp_path_factory: pytest.TempPathFactory) -> SharedLock:
    """A lock that every process of this test can share under any start method, and no other test sees."""
    from repro_loader.reference import SharedLock

    pytestconfig.stash[RECORDER].folders.append(folder := tmp_path_factory.mktemp("repro_lock"))
    return SharedLock("repro_lock", directory=folder)


@pytest.fixture
def repro_devices() -> Iterator[SimulatedDevices]:
    """Two simulated CUDA devices in the test's own process. `pins` lists the device of each pinned tensor."""
    from repro_loader.testing import SimulatedDevices

    with SimulatedDevices(2) as devices:
        yield devices
