"""Replay tokens: compressed JSON in URL-safe text. A token is data, never a pickle."""

from __future__ import annotations

import ast
import base64
import json
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from repro_loader.errors import UsageError
from repro_loader.settings.names import finding_name
from repro_loader.settings.scenario import Scenario

PREFIX = "rl1."  # the digit is the format's version
_MAX_BYTES = 1 << 20
# Text that tokens refer to instead of holding it, which halves their length. It is part of the format: never edit it.
_DICTIONARY = (
    b'"virtual":true,"fuzzing":true,"params":{"resume":[[0,"habit":"hash_seed":2,"attempt":1,"seeding":"per-rank",'
    b'"experiment":"devices","start":"spawn","delays":["stall-worker",0],["jitter",0],"skim":"sweep":true,'
    b"nondeterministic-dependent duplicate-randomness repeated-epoch missing-samples uneven-ranks lock-"
    b'{"finding":"shard-overlap","targets":["tests/test_data.py:build"],"options":{"profile":"quick","seed":'
    b'"],"options":{},"scenarios":[{"ranks":2,"workers":2,"start":"fork","seed":0,"epochs":2,"max_batches":32},'
    b'{"ranks":1,"workers":0,"start":"fork","seed":0,"epochs":2,"max_batches":32}]}'
)


def command_for(token: str) -> str:
    return f"repro-loader replay {token}"


def _with_params(scenario: Scenario, convert: Callable[[Any], Any]) -> Scenario:
    return scenario.but(params=tuple((name, convert(value)) for name, value in scenario.params))


@dataclass(frozen=True)
class Replay:
    finding: str
    targets: tuple[str, ...]  # two for a comparison of two pipelines
    options: dict[str, Any]  # a callable stands as {"callable": its name}
    scenarios: tuple[Scenario, ...]

    def encode(self) -> str:
        # Drawn values go as Python literals, since JSON would turn a tuple into a list.
        scenarios = [_with_params(scenario, repr).to_json() for scenario in self.scenarios]
        body = json.dumps({**vars(self), "scenarios": scenarios}, separators=(",", ":"), default=repr)
        deflater = zlib.compressobj(9, zdict=_DICTIONARY)
        packed = deflater.compress(body.encode()) + deflater.flush()
        return PREFIX + base64.urlsafe_b64encode(packed).decode().rstrip("=")

    @classmethod
    def decode(cls, token: str) -> Replay:
        token = "".join(token.split())  # terminals wrap long lines
        if not token.startswith(PREFIX):
            raise UsageError(f"this is not a replay token that this version reads: it should start with {PREFIX!r}")
        try:
            packed = base64.urlsafe_b64decode(token.removeprefix(PREFIX) + "==")
            inflater = zlib.decompressobj(zdict=_DICTIONARY)
            body = json.loads(inflater.decompress(packed, _MAX_BYTES))
            if not inflater.eof or not body["scenarios"]:
                raise ValueError
            scenarios = tuple(_with_params(Scenario.from_json(each), ast.literal_eval) for each in body["scenarios"])
            replay = cls(
                finding_name(body["finding"]), tuple(map(str, body["targets"])), dict(body["options"]), scenarios
            )
        except (ValueError, KeyError, TypeError, AttributeError, SyntaxError, RecursionError, zlib.error):
            raise UsageError("the replay token is damaged; copy it again, whole") from None
        for scenario in scenarios:
            scenario.validate()
        return replay
