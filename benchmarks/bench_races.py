"""How often a race is found and how often its token shows it again, with delays on and off."""

from __future__ import annotations

from repro_loader.checks.registry import FAMILY_OF
from repro_loader.search.checking import investigate
from repro_loader.search.replaying import replay
from repro_loader.settings.options import Options

from ._measure import PIPELINES

SEEDS = range(20)
RACES = {"delivered_as_ready": "timing-dependent", "shared_counter": "timing-dependent", "missing_lock": "lock-overlap"}


def main() -> None:
    for target, name in RACES.items():
        for delays in ("all", "off"):
            found = replayed = 0
            for seed in SEEDS:
                shape = {"ranks": 1, "workers": 2, "start": "fork", "epochs": 1}
                options = Options.parse({"profile": "quick", "seed": seed, "delays": delays, **shape})
                report = investigate(f"{PIPELINES}:{target}", options, [FAMILY_OF[name]])
                for finding in (finding for finding in report.findings if finding.name == name):
                    found += 1
                    replayed += name in {again.name for again in replay(finding.replay).findings}
            print(f"{target:20} delays {delays:4} found {found}/{len(SEEDS)}, replayed {replayed}/{found}", flush=True)


if __name__ == "__main__":
    main()
