"""Run each of the four assertions on a broken pipeline and on its fixed twin: run_demo.py [PROFILE]"""

import sys
import textwrap
from pathlib import Path

import repro_loader

PIPELINES = Path(__file__).with_name("pipelines.py")
STORIES = [
    (repro_loader.assert_deterministic, "photos", "random crops of JPEG files"),
    (repro_loader.assert_exclusive, "tape", "a tape drive behind a lock"),
    (repro_loader.assert_sharded, "log", "a stream of log lines"),
    (repro_loader.assert_pinned, "prefetch", "a thread that pins batches"),
]


def main(profile="standard"):
    surprises = 0
    for assertion, name, story in STORIES:
        print(f"\n=== {assertion.__name__}: {story} ===", flush=True)
        for twin in ("broken", "fixed"):
            try:
                report = assertion(f"{PIPELINES}:{name}_{twin}", profile=profile)
            except repro_loader.CheckFailed as failure:
                report = failure.report
            surprises += report.ok != (twin == "fixed")
            print(f"\n{name}_{twin}: {'passes' if report.ok else 'FAILS'} ({len(report.traces)} runs)", flush=True)
            for finding in report.findings:
                print(textwrap.indent(str(finding), "  "), flush=True)
    print(
        f"\n{surprises} verdicts were wrong." if surprises else "\nAll four bugs were caught, and all four fixes pass."
    )
    return 1 if surprises else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
