"""Single runs for a test's own assertions: any function on several ranks, and a pipeline on devices."""

from __future__ import annotations

import functools
import inspect
import pickle
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import cloudpickle

from repro_loader import api
from repro_loader.errors import UsageError
from repro_loader.history.events import Failure
from repro_loader.history.trace import Trace
from repro_loader.launch.targets.adapters import takes_env
from repro_loader.launch.targets.job import name_of
from repro_loader.report.model import CheckFailed, NotChecked
from repro_loader.sandbox.real_folders import sharing_folders
from repro_loader.search.checking import investigate
from repro_loader.settings.env import Env
from repro_loader.settings.options import Options
from repro_loader.settings.perturbations import GiveDevices

_OUR_FRAME = re.compile(r"  File .*, in _call_in_rank\n(?:    .*\n)*")


def _call_in_rank(function: Callable[..., Any], folder: Path, env: Env) -> Iterator[Any]:
    """A loop with no batches, so that the harness calls nothing on the function's behalf."""
    result = function(env) if takes_env(function, {}) else function()
    try:
        (folder / str(env.rank)).write_bytes(cloudpickle.dumps(result))
    except (TypeError, RuntimeError, pickle.PicklingError) as error:
        raise UsageError(f"the result of rank {env.rank} cannot be pickled: {error}") from None
    yield from ()


def run_on_ranks(function: Callable[..., Any], **options: Any) -> list[Any]:
    """Call `function(env)` or `function()` on each rank of a process group, and return the results by rank."""
    if not callable(function) or inspect.isgeneratorfunction(function) or inspect.iscoroutinefunction(function):
        raise UsageError(f"expected a plain function that returns its result, got {function!r}")
    with tempfile.TemporaryDirectory(prefix="repro-loader-results-") as name, sharing_folders([Path(name)]):
        folder = Path(name)
        try:
            trace = api.record(functools.partial(_call_in_rank, function, folder), **options)
        except (CheckFailed, NotChecked) as error:
            error.report.target = name_of(function)
            failures = error.report.traces[0].of(Failure)
            if isinstance(error, CheckFailed) and failures:
                traceback = _OUR_FRAME.sub("", failures[0].traceback)
                message = f"rank {failures[0].rank} failed: {failures[0].error}\n{traceback}"
                raise CheckFailed(message, error.report) from None
            raise type(error)(str(error).replace("<partial>", error.report.target), error.report) from None
        return [pickle.loads((folder / str(rank)).read_bytes()) for rank in range(trace.scenario.ranks)]


def record_on_devices(target: Any, **options: Any) -> Trace:
    """Like `record`, with a device for each rank. They are simulated where the machine has too few."""
    # The plain run tells the pipeline's own crash, which fails, from one that the simulation causes.
    try:
        plain = api.record(target, **options)
    except NotChecked as error:  # it may need the devices
        plain = error.report.traces[0]
    options.pop("scenario", None)
    report = investigate(target, Options.parse(options), [], [plain.scenario.plus(GiveDevices())])
    if not (trace := report.traces[0]).completed:
        reason = next((failure.error for failure in trace.of(Failure)), "it hangs")
        raise NotChecked(f"{report.target} did not run with devices: {reason}", report)
    return trace
