"""Find the script in a launch line. A launcher's own parser reads its options, so they mean what they do there."""

from __future__ import annotations

import dataclasses
import importlib
import os
import re
import shutil
import sysconfig
import tokenize
from collections.abc import Sequence
from typing import Any, NoReturn

from repro_loader.errors import UsageError
from repro_loader.settings.script import Script

_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_PYTHON = re.compile(r"python[\d.]*(\.exe)?")
_PYTHONS_SWITCHES = re.compile("-[uBOEsI]+")
_ONE_RANK_FOR_EACH_DEVICE = 2  # where the line leaves the count to the machine
_OF_ACCELERATE = ("ACCELERATE_", "FSDP_", "PARALLELISM_CONFIG_")


def script_of(words: Sequence[str], *, is_module: bool = False) -> Script:
    if not words:
        raise UsageError("name a SCRIPT.py, -m MODULE or a command (see repro-loader run --help)")
    first, *rest = words
    command = os.path.basename(first)
    if is_module:
        is_launcher = first in _MODULES
        return _MODULES[first](rest) if is_launcher else Script(first, _passed_on(rest), is_module=True)
    if first == "-m":
        return script_of(rest, is_module=True)
    if assigned := _ASSIGNMENT.fullmatch(first):
        script = script_of(rest)
        # The devices are the harness's to choose.
        own = () if assigned[1] == "CUDA_VISIBLE_DEVICES" else ((assigned[1], assigned[2]),)
        return dataclasses.replace(script, variables=(*own, *script.variables))
    if _PYTHON.fullmatch(command) or _PYTHONS_SWITCHES.fullmatch(first):
        return script_of(rest)
    if command == "torchrun":
        return _under_torchrun(rest)
    if (command, *rest[:1]) == ("accelerate", "launch"):
        return _under_accelerate(rest[1:])
    if command in ("deepspeed", "srun", "mpirun", "sbatch"):
        raise UsageError(f"{command} is not understood; give the script that it starts, and its counts with --ranks")
    return Script(first if os.path.isfile(first) or first.endswith(".py") else _command(first), _passed_on(rest))


def _passed_on(words: Sequence[str]) -> tuple[str, ...]:
    """A `--` right after the script is not the script's."""
    return tuple(words[1:] if words[:1] == ["--"] else words)


def _command(name: str) -> str:
    """Return the file of a console command, which is a short Python script. PATH may hold only a shim for it."""
    if not (path := shutil.which(name, path=sysconfig.get_path("scripts")) or shutil.which(name)):
        raise UsageError(f"there is no script or command {name!r}")
    try:
        with tokenize.open(path) as file:
            compile(file.read(), path, "exec")
    except (SyntaxError, ValueError):
        raise UsageError(f"{path} is not written in Python; give the script that it starts") from None
    return path


def _parsed(parser: Any, launcher: str, words: Sequence[str]) -> Any:
    def refuse(message: str) -> NoReturn:
        raise UsageError(f"{launcher}: {message}")

    parser.error = refuse
    return parser.parse_args(words)


def _launched(given: Any, ranks_per_node: int, nodes: int) -> Script:
    words = [given.training_script, *given.training_script_args]
    script = script_of(words) if given.no_python else Script(words[0], tuple(words[1:]), given.module)
    return dataclasses.replace(script, ranks_per_node=ranks_per_node, nodes=nodes)


def _under_torchrun(words: Sequence[str]) -> Script:
    from torch.distributed.run import get_args_parser

    given = _parsed(get_args_parser(), "torchrun", words)
    per_node, nodes = str(given.nproc_per_node), given.nnodes.rpartition(":")[2]
    if not (nodes.isdigit() and int(nodes)) or not (per_node.isalpha() or (per_node.isdigit() and int(per_node))):
        raise UsageError(f"torchrun: expected counts above 0, got {given.nnodes!r} nodes of {per_node!r} processes")
    return _launched(given, int(per_node) if per_node.isdigit() else _ONE_RANK_FOR_EACH_DEVICE, int(nodes))


def _under_accelerate(words: Sequence[str]) -> Script:
    """It tells the script its options, and those of its configuration file, in variables."""
    try:
        launch = importlib.import_module("accelerate.commands.launch")
    except ImportError:
        raise UsageError("accelerate is not installed in this environment") from None
    given = _parsed(launch.launch_command_parser(), "accelerate launch", words)
    has_a_count, given.quiet = bool(given.num_processes), True
    try:
        given, configuration, _ = launch._validate_launch_command(given)
        ranks = given.num_processes if has_a_count or configuration else _ONE_RANK_FOR_EACH_DEVICE
        nodes, given.num_machines, given.main_process_port = given.num_machines or 1, 1, 0
        variables = launch.prepare_multi_gpu_env(given)
    except (ValueError, OSError) as error:
        raise UsageError(f"accelerate launch: {error}") from None
    if given.use_deepspeed or given.use_megatron_lm:
        raise UsageError("DeepSpeed and Megatron are not checked; launch without them, which leaves the data as it is")
    own = {name: value for name, value in variables.items() if name.startswith(_OF_ACCELERATE)}
    return dataclasses.replace(_launched(given, max(1, ranks // nodes), nodes), variables=tuple(own.items()))


_MODULES = {"torch.distributed.run": _under_torchrun, "accelerate.commands.launch": _under_accelerate}
