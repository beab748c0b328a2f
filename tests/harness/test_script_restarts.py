"""`--restart-args`: a script must go on from its checkpoint as the unbroken run does."""

from pathlib import Path

import pytest
from script_parts import check_script

from repro_loader.cli import main

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("project")]

RESTARTS = """
    import itertools
    how = sys.argv[-1]

    class Noisy(list):
        def __getitem__(self, index):
            return super().__getitem__(index) + torch.rand(1) / 2

    def ahead(batches):
        following = next(batches, None)
        while (batch := following) is not None:
            following = next(batches, None)
            yield batch

    model = start()
    step = torch.load("last.pt")["steps" if how == "crashes" else "step"] if "--resume" in sys.argv else 0
    sampler = DistributedSampler(POINTS)
    loader = DataLoader(Noisy(POINTS) if how == "noisy" else POINTS, 2, sampler=sampler)
    for epoch in range(step // len(loader), 4):
        if how != "forgets the epoch" or step % len(loader) == 0:
            sampler.set_epoch(epoch)
        done = step % len(loader)
        skipped = {"repeats": 0, "skips": done + 2 * bool(done)}.get(how, done)
        if how == "noisy":
            loader = DataLoader(loader.dataset, 2, sampler=sampler, generator=torch.Generator())
            torch.rand(done)
        for batch in ahead(itertools.islice(loader, skipped, None)):
            model(batch.cuda()).sum().backward()
            step += 1
            if step % 5 == 0 and dist.get_rank() == 0:
                torch.save({"step": step}, "last.pt")
"""


def restarted(how):
    return check_script(RESTARTS, f"--restart-args=--resume '{how}'", arguments=[how] * (how == "noisy"))


def test_a_script_that_skips_to_its_position_passes():
    assert restarted("well").is_clean("resume-mismatch")
    assert [path.name for path in Path().iterdir()] == ["train.py"]


@pytest.mark.parametrize(
    ("how", "said"),
    [
        ("repeats", "after 5 batches, rank 0 goes on with batch 0, so it repeats 5 batches"),
        ("skips", "so it skips 2 batches"),
        ("forgets the epoch", "after 25 batches, rank 0 goes on with batch 1"),
        ("crashes", "fails when it is restarted: KeyError"),
    ],
)
def test_a_wrong_restart_is_described(how, said):
    finding = restarted(how).only("resume-mismatch")
    assert said in finding["message"]
    if how == "skips":
        assert main(["replay", finding["replay"]]) == 1


def test_other_augmentation_is_a_warning():
    result = restarted("noisy")
    assert (result.status, result.found["resume-mismatch"]["severity"]) == (0, "warning")


BY_EPOCH_AND_STEP = """
    import glob
    model, forgets = torch.nn.Linear(1, 1), "forgets" in sys.argv
    saved = torch.load(max(glob.glob("step-*.pt"), key=os.path.getmtime)) if "--resume" in sys.argv else (0, 0)

    def train(epoch, loader, done):
        for step, batch in enumerate(loader, done + 1):
            model(batch).sum().backward()
            if step == int(sys.argv[1]):
                torch.save((epoch, step), f"step-{epoch}-{step}.pt")

    for epoch in range(saved[0], 3):
        generator = torch.Generator().manual_seed(epoch - saved[0] if forgets else epoch)
        done = saved[1] if epoch == saved[0] else 0
        loader = DataLoader(POINTS, batch_sampler=torch.randperm(48, generator=generator).view(6, 8)[done:].tolist())
        if done:
            train(epoch, loader, done)
        else:
            train(epoch, loader, 0)
"""


@pytest.mark.parametrize("step", ["3", "6"], ids=["half of it is left", "none of it is left"])
def test_the_epoch_of_a_restart_may_be_read_on_another_line(step):
    result = check_script(BY_EPOCH_AND_STEP, "--restart-args=--resume", "--ranks=1", arguments=[step])
    assert result.is_clean("resume-mismatch")
    assert "Loader 2" not in result.notes


def test_going_on_as_after_an_earlier_checkpoint_is_a_mismatch():
    result = check_script(BY_EPOCH_AND_STEP, "--restart-args=--resume forgets", "--ranks=1", arguments=["3"])
    finding = result.only("resume-mismatch")
    assert "after 9 batches, rank 0 goes on with batch 3" in finding["message"]


def test_a_script_that_never_saves_is_not_checked():
    result = check_script("for epoch in range(3):\n    sum(DataLoader(POINTS, 4))", "--restart-args=", "--ranks=1")
    assert "have it save more often" in result.reasons["resume-mismatch"]


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["--restart-args=--name 'open"], "restart_args: no closing quotation"),
        (["--restart-args=", "--in-place"], "which in_place turns off"),
        (["--loader=0"], "loader: expected a whole number"),
    ],
)
def test_misuse_is_named(options, said, capsys):
    Path("train.py").touch()
    assert main(["run", *options, "train.py"]) == 2
    assert said in capsys.readouterr().err


def test_a_long_skip_through_an_iterator_of_the_scripts_own_is_no_training():
    body = """
        class Batches:
            def __init__(self):
                self.inner = iter(DataLoader(torch.arange(200.0)[:, None], 2))

            def __next__(self):
                return next(self.inner)

        model, batches, done = torch.nn.Linear(1, 1), Batches(), torch.load("last.pt") if sys.argv[1:] else 0
        for _ in range(done):
            next(batches)
        for step in range(done + 1, 101):
            model(next(batches)).sum().backward()
            if step == 80:
                torch.save(step, "last.pt")
    """
    assert check_script(body, "--restart-args=--resume", "--ranks=1").is_clean("resume-mismatch")
