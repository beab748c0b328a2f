"""Supervision in real scripts: on several ranks, and behind a framework."""

from importlib.util import find_spec
from pathlib import Path

import pytest

from repro_loader.search.replaying import replay
from repro_loader.search.scripts import investigate_script
from repro_loader.settings.options import Options
from repro_loader.settings.perturbations import Scout
from repro_loader.settings.script import Script

pytestmark = pytest.mark.slow

EVALUATES = """
import sys, torch, torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

dist.init_process_group("gloo")
torch.manual_seed(0)
way, model, train, held_out = sys.argv[1], torch.nn.Linear(4, 1), torch.randn(16, 4), torch.randn(16, 4)
train_loader = DataLoader(train, 4, sampler=DistributedSampler(train))
val_loader = DataLoader(held_out, 4, sampler=None if way == "all" else DistributedSampler(held_out))
for epoch in range(2):
    for batch in train_loader:
        (loss := model(batch).sum()).backward()
        dist.all_reduce(loss.detach())
    with torch.no_grad():
        error = sum(model(batch).sum() for batch in val_loader)
    if way == "objects":
        dist.all_gather_object([None, None], error.item())
    if way == "file":
        open(f"error-{dist.get_rank()}.txt", "w").close()
    dist.broadcast(error, 0)
    dist.barrier()
"""

STRIPS = """
import datasets, torch, transformers

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.of_size, self.of_sound = torch.nn.Linear(1, 1), torch.nn.Linear(6, 1)

    def forward(self, size, sounds=None):
        return {"loss": (self.of_size(size) + (0 if sounds is None else self.of_sound(sounds))).square().mean()}

data = datasets.Dataset.from_dict({"size": [[float(n)] for n in range(16)], "sound": torch.rand(16, 6).tolist()})
arguments = transformers.TrainingArguments("out", save_strategy="no", report_to=[], num_train_epochs=1)
transformers.Trainer(Model(), arguments, train_dataset=data).train()
"""


def scouted(code, *arguments, ranks=1):
    """Make only the run that these checks read."""
    Path("train.py").write_text(code)
    options = Options.parse({})
    scenario = options.scenario(ranks=ranks, start="fork", simulate=True, extra_passes=2).plus(Scout())
    return investigate_script(Script("train.py", arguments), options, ["supervision"], [scenario])


@pytest.mark.parametrize(
    ("way", "status", "applies"),
    [
        ("none", "failed", True),
        ("objects", "passed", True),
        ("file", "not-checked", True),
        ("all", "not-checked", False),
    ],
)
def test_only_what_follows_an_evaluation_can_gather_it(project, way, status, applies):
    report = scouted(EVALUATES, way, ranks=2)
    (check,) = (each for each in report.checks if each.name == "ungathered-evaluation")
    assert (check.status, check.applies) == (status, applies), str(report)
    for finding in report.findings:
        assert [each.name for each in replay(finding.replay).findings] == ["ungathered-evaluation"]


def test_a_column_that_the_trainer_strips_before_loading(project):
    for library in ("datasets", "transformers", "accelerate"):
        if not find_spec(library):
            pytest.skip(f"{library} is not installed")
    (finding,) = scouted(STRIPS).findings
    assert (finding.name, finding.witness[1]) == ("dropped-field", "'sound' is removed from the dataset by the trainer")
