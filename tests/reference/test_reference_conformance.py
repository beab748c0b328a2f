"""Every pipeline in every framework: what the training step receives, unbroken and after a resume.

A framework is imported once, and one set of rank processes runs all its cases.
"""

import gc
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import pytest
import reference_frameworks as frameworks
import torch.distributed as dist
from reference_frameworks import BETWEEN_EPOCHS, EPOCHS, MID_EPOCH, STOPS
from reference_pipelines import PIPELINES, SIZE, Setting

NO_STATEFUL_LOADER = {"FixedWorkerLoader", "RunOnceLoader"}


@dataclass(frozen=True)
class Framework:
    train: Callable
    modules: tuple
    pipelines: frozenset = frozenset(PIPELINES)
    stops: tuple = STOPS
    # Where it cannot be right, a run must warn with these words. A key is (pipeline, has workers, stop, ranks).
    loud: dict = field(default_factory=dict)
    # The run follows the warning that has these words, and so must be right in spite of it.
    advice: str | None = None


def for_any_workers(name, stop, words):
    return {(name, has_workers, stop, ranks): words for has_workers in (False, True) for ranks in (1, 2)}


TORCHDATA = "torchdata.stateful_dataloader"
WITH_STATE = frozenset(PIPELINES) - NO_STATEFUL_LOADER
UNSEEDED = {
    ("FixedWorkerLoader", False, stop, ranks): "ignores its seed" for stop in (None, *STOPS) for ranks in (1, 2)
}
FRAMEWORKS = {
    "plain loop": Framework(frameworks.plain_loop, ()),
    "torchdata": Framework(frameworks.stateful_loop, (TORCHDATA,), WITH_STATE),
    # Lightning says itself that a loader without a state cannot resume in mid-epoch.
    "lightning": Framework(frameworks.lightning_trainer, ("lightning",), stops=(BETWEEN_EPOCHS,)),
    "lightning with torchdata": Framework(
        frameworks.lightning_with_state,
        ("lightning", TORCHDATA),
        WITH_STATE,
        loud=for_any_workers("streams", MID_EPOCH, "stream that has no length"),
    ),
    "accelerate": Framework(frameworks.accelerate_loop, ("accelerate",), loud=UNSEEDED),
    "accelerate with torchdata": Framework(
        frameworks.accelerate_with_state,
        ("accelerate", TORCHDATA),
        frozenset({"DistributedSampler", "nested", "streams", "Prefetcher"}),
        loud={("streams", True, MID_EPOCH, 2): "state of a dispatched stream"},
        advice="register_for_checkpointing",
    ),
    # It takes a dataset with a length, and no sampler or loader.
    "transformers": Framework(
        frameworks.hugging_face_trainer,
        ("transformers.trainer",),
        frozenset({"DistributedSampler", "ElasticSampler", "nested", "sized stream"}),
    ),
}
# The usual run has each framework once. The manual's recipes, which it runs too, add the Hugging Face Trainer.
USUAL = {("plain loop", 1), ("torchdata", 1)}


def run_all(framework, folder):
    """Return this rank's `{(pipeline, workers): {stop: (steps, warnings)}}`."""
    gc.freeze()
    results = {}
    for name in sorted(framework.pipelines):
        pipeline = PIPELINES[name]
        for workers in [pipeline.workers] if pipeline.needs_workers else [0, pipeline.workers]:
            setting = Setting(workers, folder / f"{name} {workers}")
            setting.folder.mkdir(exist_ok=True)
            for stop in (None, *framework.stops):
                with frameworks.our_warnings() as messages:
                    steps = framework.train(pipeline, setting, stop)
                results.setdefault((name, workers), {})[stop] = steps, messages
                # The next run's workers must not inherit a loader that is waiting to be collected.
                gc.collect()
                dist.barrier()
    return results


def faults_of_unbroken(pipeline, ranks):
    """Yield what is wrong with the steps of all ranks."""
    orders = [
        [number for steps in ranks for epoch, numbers, _ in steps if epoch == wanted for number in numbers]
        for wanted in range(EPOCHS)
    ]
    if any(sorted(order) != list(range(SIZE)) for order in orders):
        yield f"an epoch does not hold each sample once: {orders}"
    if len({len(steps) for steps in ranks}) > 1:
        yield "the ranks took unequally many steps"
    if pipeline.shuffles and len(set(map(tuple, orders))) < EPOCHS:
        yield f"an order came twice: {orders}"
    # Two of 48 draws from 2**40 are equal by chance once in a billion runs.
    if len({noise for steps in ranks for _, _, noises in steps for noise in noises}) != EPOCHS * SIZE:
        yield "a draw came twice"


def draws_by_sample(ranks):
    return {
        (epoch, number): noise
        for steps in ranks
        for epoch, numbers, noises in steps
        for number, noise in zip(numbers, noises, strict=True)
    }


def draws_of_a_plain_loop(name, folder):
    loader, steps = PIPELINES[name].build(Setting(0, folder)), []
    for epoch in range(EPOCHS):
        frameworks.set_epoch_by_hand(loader, epoch)
        steps += [frameworks.row(epoch, batch) for batch in loader]
    return draws_by_sample([steps])


def resumes_exactly(name, stop, unbroken, resumed, steps_before):
    expected = unbroken[steps_before:]
    if PIPELINES[name].draws_belong_to_samples or (name == "FixedWorkerLoader" and stop == BETWEEN_EPOCHS):
        return resumed == expected
    return [step[:2] for step in resumed] == [step[:2] for step in expected]


def faults_of(framework, name, workers, ranks, folder):
    unbroken = [runs[None][0] for runs in ranks]
    for stop in (None, *framework.stops):
        messages = {message for runs in ranks for message in runs[stop][1]}
        if words := framework.loud.get((name, workers > 0, stop, len(ranks))):
            if not messages or not all(words in message for message in messages):
                yield f"{stop}: expected a warning with {words!r}, but got {messages}"
            continue
        yield from (message for message in messages if not (framework.advice and framework.advice in message))
        if stop is None:
            yield from faults_of_unbroken(PIPELINES[name], unbroken)
            comparable = PIPELINES[name].draws_belong_to_samples
            if comparable and draws_by_sample(unbroken) != draws_of_a_plain_loop(name, folder):
                yield "the draws are not those of a plain loop"
            continue
        before = frameworks.steps_before(stop, len(ranks))
        for steps, runs in zip(unbroken, ranks, strict=True):
            if not resumes_exactly(name, stop, steps, runs[stop][0], before):
                yield f"{stop}: expected {steps[before:]}, but got {runs[stop][0]}"


@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        pytest.param(name, ranks, marks=[] if (name, ranks) in USUAL else [pytest.mark.slow])
        for name in FRAMEWORKS
        for ranks in (1, 2)
    ],
)
def test_training_receives_the_right_batches(name, ranks, tmp_path):
    framework = FRAMEWORKS[name]
    for module in framework.modules:
        pytest.importorskip(module)
    results = frameworks.on_ranks(partial(run_all, framework, tmp_path), ranks, tmp_path)
    assert {pipeline for pipeline, _ in results[0]} == framework.pipelines
    faults = {
        case: list(faults_of(framework, *case, [rank[case] for rank in results], tmp_path)) for case in results[0]
    }
    assert {case: found for case, found in faults.items() if found} == {}
