"""Training jobs at their real size: hollow models, meshes, launch lines, and the later parts of a long run."""

import sys
import textwrap
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from script_parts import HEAD, check_script

from repro_loader import UsageError
from repro_loader.cli.launch_lines import script_of
from repro_loader.history.events import Failure, Hang
from repro_loader.launch.host.runner import Runner
from repro_loader.search.scripts import investigate_script
from repro_loader.settings.options import Options
from repro_loader.settings.scenario import Scenario
from repro_loader.settings.script import Script

pytestmark = pytest.mark.usefixtures("project")
slow = pytest.mark.slow
COVERAGE = ("shard-overlap", "missing-samples")
# One of its layers would take a gigabyte.
LARGE = "torch.nn.Sequential(torch.nn.Linear(1, 1 << 14), *(torch.nn.Linear(1 << 14, 1 << 14) for _ in range(256)))"


@pytest.mark.parametrize(
    ("line", "script"),
    [
        ("train.py -- --lr 1", Script("train.py", ("--lr", "1"))),
        ("A=1 CUDA_VISIBLE_DEVICES=3 python3 -u -m a.b c", Script("a.b", ("c",), True, variables=(("A", "1"),))),
        ("torchrun --standalone --nproc_per_node 8 t.py -m x", Script("t.py", ("-m", "x"), ranks_per_node=8)),
        ("torchrun --nnodes=1:4 --nproc-per-node=gpu -m t", Script("t", (), True, ranks_per_node=2, nodes=4)),
        ("python -m torch.distributed.run t.py", Script("t.py", ranks_per_node=1)),
    ],
)
def test_a_launch_line_names_its_script(line, script):
    assert script_of(line.split()) == script
    assert Script.parse(str(script)).variables == script.variables


def test_a_console_command_is_its_python_file():
    assert "import" in Path(script_of(["pytest", "-q"]).path).read_text()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("torchrun --nproc-per-node=0 t.py", "counts above 0"),
        ("torchrun --standalone", "torchrun: .* required"),
        ("no-such-command", "no script or command"),
        ("deepspeed t.py", "deepspeed is not understood"),
        pytest.param("ls", "not written in Python", marks=pytest.mark.skipif(sys.platform != "linux", reason="ls")),
    ],
)
def test_a_line_that_starts_no_script_is_refused(line, cause):
    with pytest.raises(UsageError, match=cause):
        script_of(line.split())


@slow
def test_accelerates_options_and_configuration_reach_the_script():
    pytest.importorskip("accelerate")
    Path("job.yaml").write_text("distributed_type: MULTI_GPU\nnum_processes: 4\nmixed_precision: bf16\n")
    script = script_of(["accelerate", "launch", "--config_file", "job.yaml", "t.py", "--num_processes", "9"])
    assert (script.path, script.arguments, script.ranks_per_node) == ("t.py", ("--num_processes", "9"), 4)
    assert dict(script.variables)["ACCELERATE_MIXED_PRECISION"] == "bf16"


RESTARTING = f"""
    from itertools import islice
    from torch.distributed import checkpoint
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    dist.init_process_group("nccl")
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    with torch.device("meta"):
        model = {LARGE.replace("256", "23")}
    fully_shard(model).to_empty(device="cuda")
    optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler()
    loader, state = DataLoader(POINTS, 8, sampler=DistributedSampler(POINTS)), {{"done": torch.zeros(())}}
    if sys.argv[1:]:
        checkpoint.load(state := {{**state, "model": model.state_dict()}}, checkpoint_id=sys.argv[1])
    first, skipped = divmod(done := int(state["done"]), len(loader))
    for epoch in range(first, 3):
        loader.sampler.set_epoch(epoch)
        for batch in islice(loader, skipped * (epoch == first), None):
            scaler.scale(torch.compile(model)(batch.cuda()).mean()).backward()
            scaler.step(optimizer)
            scaler.update()
            if (done := done + 1) % 4 == 0:
                saved = {{"model": model.state_dict(), "done": torch.tensor(float(done))}}
                checkpoint.save(saved, checkpoint_id=f"steps/{{done}}")
"""


@slow
def test_a_large_sharded_model_is_hollow_and_restarts_from_its_folder():
    result = check_script(RESTARTING, "--ranks=2", "--restart-args={checkpoint}")
    assert result.is_clean(*COVERAGE, "resume-mismatch")
    assert "6,174,425,088 parameters, was hollow" in result.notes


@slow
def test_a_real_model_that_does_not_fit_is_refused():
    result = check_script(f"model = {LARGE.replace('1 << 14', '1 << 16')}", "--model=real", "--ranks=1")
    assert (result.status, result.found) == (2, {})
    assert "its real model does not fit" in result.notes


MINING = """
    torch.manual_seed(0)
    model, weight = torch.nn.Linear(1, 1), 1
    for epoch in range(3):
        for batch in DataLoader(POINTS * weight, 8):
            (loss := model(batch).mean().sigmoid()).backward()
        weight = loss.item()
"""


@slow
def test_data_that_depends_on_a_hollow_model_is_not_vouched_for():
    result = check_script(MINING, "--model=hollow", "--ranks=1")
    assert (result.status, result.passed) == (2, set())
    assert "depends on what the model computes" in result.reasons["shard-overlap"]


MESH = """
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    mesh = init_device_mesh("cuda", (2, 2), mesh_dim_names=("a", "b"))
    model = parallelize_module(torch.nn.Linear(1, 2).cuda(), mesh["b"], ColwiseParallel())
    place = (4, dist.get_rank()) if sys.argv[1:] else (2, mesh["a"].get_local_rank())
    loader = DataLoader(POINTS, 6, sampler=DistributedSampler(POINTS, *place))
    for epoch in range(2):
        loader.sampler.set_epoch(epoch)
        for batch in loader:
            model(batch.cuda()).sum().backward()
"""


@slow
def test_a_mesh_gets_its_ranks_and_names_its_replicas():
    result = check_script(MESH, "--model=hollow", "--seeding=same")
    assert result.is_clean(*COVERAGE, "replica-mismatch")
    assert {run["ranks"] for run in result.plain_runs} == {4}


@slow
def test_replicas_that_are_sharded_by_global_rank_are_found():
    assert "replica-mismatch" in check_script(MESH, "--seeding=same", arguments=["global"]).found


BY_HAND = """
    dist.init_process_group("gloo")
    model = torch.nn.Linear(1, 8)
    for epoch in range(2):
        for batch in DataLoader(POINTS, 8):
            (loss := model(batch).sum()).backward()
            for tensor in [each.grad for each in model.parameters()] if sys.argv[1:] else [loss.detach()]:
                dist.all_reduce(tensor)
"""


@slow
def test_gradients_that_are_averaged_by_hand_mean_several_ranks():
    assert check_script(BY_HAND, arguments=["gradients"]).only("shard-overlap")
    assert check_script(BY_HAND).is_clean()


FILES = """
    def batches(rank, ranks):
        for number in range(3):
            yield from torch.load(f"part-{number}.pt")[rank * (number == 0 or not sys.argv[1:]) :: ranks]

    model = start()
    for batch in batches(dist.get_rank(), dist.get_world_size()):
        model(batch.cuda()).sum().backward()
"""


@slow
@pytest.mark.parametrize("arguments", [[], ["forgets"]])
def test_a_stream_is_followed_into_its_next_file(arguments):
    for number in range(3):
        torch.save(torch.arange(160.0).view(80, 2, 1) + 1000 * number, f"part-{number}.pt")
    result = check_script(FILES, "--seeding=same", arguments=arguments)
    assert result.only("shard-overlap") if arguments else result.is_clean("shard-overlap")


AUGMENTED = """
    class Noisy:
        def __init__(self, part): self.part = part
        def __len__(self): return len(self.part)
        def __getitem__(self, index): return self.part[index][0] + torch.rand(1)

    torch.manual_seed(0)
    data, model = torch.utils.data.TensorDataset(POINTS), torch.nn.Linear(1, 1)
    train_loader = DataLoader(Noisy(torch.utils.data.Subset(data, range(int(sys.argv[1])))), 8)
    val_loader = DataLoader(Noisy(torch.utils.data.Subset(data, range(32, 48))), 8)
    for epoch in range(2):
        for batch in train_loader:
            model(batch).sum().backward()
        sum(batch.sum() for batch in val_loader)
"""


@slow
def test_augmented_samples_are_told_apart_by_where_they_came_from():
    assert (
        "8 samples in common" in check_script(AUGMENTED, "--ranks=1", arguments=["40"]).only("shard-overlap")["message"]
    )
    assert "have no sample in common" in check_script(AUGMENTED, "--ranks=1", arguments=["32"]).notes


SHUFFLED = """
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = torch.nn.Sequential(torch.nn.Linear(1, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
    optimizer = torch.optim.Adam(model.parameters())
    for epoch in range(2):
        for batch in DataLoader(POINTS, 8, shuffle=True):
            model(batch.cuda()).sum().backward()
            optimizer.step()
"""


@slow
def test_a_hollow_model_gets_the_batches_of_a_real_one():
    Path("train.py").write_text(HEAD + textwrap.dedent(SHUFFLED))
    runs = [Scenario(simulate=True, hollow=hollow) for hollow in (0, 1)]
    real, hollow = investigate_script(Script("train.py"), Options(), [], runs).traces
    batches = [[batch.digest for each in trace.passes for batch in each.batches] for trace in (real, hollow)]
    assert batches[0] == batches[1]
    assert len(set(batches[0])) == 12


@slow
def test_pipeline_stages_are_said_to_be_unchecked():
    body = 'torch.distributed.device_mesh.init_device_mesh("cuda", (2,), mesh_dim_names=["pp"])'
    result = check_script(body, "--ranks=2")
    assert (result.status, result.found) == (2, {})
    assert "pipeline stages are not checked" in result.notes


@slow
def test_a_hollow_model_comes_back_from_safetensors_on_a_restart():
    script = """
        from safetensors.torch import load_file, save_file

        model, loader = torch.nn.Linear(1, 3), DataLoader(POINTS, 8)
        state = load_file(sys.argv[1]) if sys.argv[1:] else {"done": torch.tensor(0), **model.state_dict()}
        done = int(state.pop("done"))
        model.load_state_dict(state)
        for number, batch in enumerate(loader, 1):
            if number > done:
                model(batch).sum().backward()
                save_file({"done": torch.tensor(number), **model.state_dict()}, f"{number}.safetensors")
    """
    result = check_script(script, "--ranks=1", "--model=hollow", "--restart-args={checkpoint}")
    assert result.is_clean("resume-mismatch")


@slow
def test_an_evaluation_that_counts_its_batches_gets_them_all_and_is_no_training():
    script = """
        class Endless(torch.utils.data.IterableDataset):
            def __iter__(self):
                return (torch.tensor([n + 0.5]) for n in range(10**9))

        @torch.no_grad()
        def estimate():
            batches = iter(DataLoader(Endless(), 2))
            return [model(next(batches)) for _ in range(20)]

        model, batches = torch.nn.Linear(1, 1), iter(DataLoader(POINTS, 4))
        ahead = next(batches)
        losses = [estimate() for split in ("first", "second")]
        for _ in range(5):
            loss, ahead = model(ahead).sum(), next(batches)
            loss.backward()
    """
    result = check_script(script, "--ranks=1", "--workers=0", "--max-batches=8")
    assert result.is_clean("nondeterministic")
    assert ("the evaluation loader" in result.notes, "train 2" in result.notes) == (True, False)


@slow
@pytest.mark.parametrize(
    ("library", "loader"),
    [
        ("accelerate", "accelerate.Accelerator().prepare(DataLoader(POINTS, 4, shuffle=True))"),
        ("torchdata.stateful_dataloader", "torchdata.stateful_dataloader.StatefulDataLoader(POINTS, 4, shuffle=True)"),
    ],
    ids=["accelerate", "torchdata"],
)
def test_a_wrapped_loader_has_a_second_epoch_after_one_that_was_cut(library, loader):
    if not find_spec(library.partition(".")[0]):
        pytest.skip(f"{library} is not installed")
    script = f"""
        import {library}

        torch.manual_seed(0)
        loader = {loader}
        for batch in (batch for epoch in range(3) for batch in loader):
            batch.requires_grad_().sum().backward()
    """
    assert check_script(script, "--ranks=1", "--max-batches=6", workers="0,2").is_clean("repeated-epoch")


@slow
def test_a_rank_that_raises_while_the_others_wait_for_it_is_a_crash_and_no_hang():
    Path("train.py").write_text(
        f"{HEAD}start()\nif dist.get_rank():\n    raise RuntimeError('no data')\ndist.barrier()\n"
    )
    with Runner(Script("train.py"), Options()) as runner:
        (trace,) = runner.run([Scenario(ranks=2, simulate=True)])
    assert ([each.error for each in trace.of(Failure)], trace.of(Hang)) == (["RuntimeError: no data"], [])
