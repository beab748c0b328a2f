"""A hollow model takes the steps that a real one does, in no memory."""

import copy
import io
import itertools
import os

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils import checkpoint

from repro_loader.history.events import DataParallel, ModelParallel
from repro_loader.history.groups import groups_in
from repro_loader.patching import Patches
from repro_loader.recording.context import here
from repro_loader.recording.models import hollow
from repro_loader.recording.models.building import Model
from repro_loader.recording.models.hollow import Hollow
from repro_loader.settings.scenario import Scenario

HUGE = 1 << 14  # A square of this side takes a gigabyte.


@pytest.fixture(autouse=True)
def sizes(monkeypatch):
    monkeypatch.setattr(here, "scenario", Scenario(hollow=1))
    monkeypatch.setattr(here, "rank_pid", os.getpid())
    monkeypatch.setattr(hollow, "numbers", hollow.Numbers())
    with Patches() as patches:
        Model((seen := []).append).switch_on(patches)
        yield seen


class Block(nn.Module):
    calls = 0

    def __init__(self, width):
        super().__init__()
        self.attention, self.norm = nn.MultiheadAttention(width, 2, dropout=0.1), nn.LayerNorm(width)
        self.table = nn.Parameter(torch.randn(width, width))

    def forward(self, x):
        Block.calls += 1
        return self.norm(x + self.attention(x, x, x)[0]) @ self.table


def language_model(width=HUGE):
    model = nn.Sequential(nn.Embedding(100, width), *(Block(width) for _ in range(4)), nn.Linear(width, 100))
    model[-1].weight = model[0].weight
    return model


def test_a_step_gives_each_parameter_a_gradient_and_runs_like_layers_once(sizes):
    class Descent(torch.optim.AdamW):  # The hook on a class's step outlives this test.
        def step(self):
            return super().step()

    model, tokens, Block.calls = language_model(), torch.randint(100, (3, 9)), 0
    optimizer = Descent(model.parameters())
    for _ in range(2):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(tokens)[tokens >= 0], tokens.flatten())
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0, error_if_nonfinite=True)
        optimizer.step()
    assert all(type(each.grad) is Hollow and each.grad.shape == each.shape for each in model.parameters())
    assert len(optimizer.state) == len(list(model.parameters()))
    assert model[0].weight is model[-1].weight
    assert Block.calls == 1
    assert sizes[-1] > 5e9
    assert type(tokens) is torch.Tensor
    assert 0 < float(f"{loss:.3f}") < 1
    assert 0 < norm.item() < 1


def test_a_layer_that_keeps_a_result_or_draws_on_the_cpu_is_never_skipped():
    class Keeping(nn.Linear):
        def forward(self, x):
            self.penalty = x.sum()
            return super().forward(x)

    class Drawing(nn.Linear):
        def forward(self, x):
            return super().forward(x) * torch.rand(()).item()

    model, states = nn.Sequential(nn.Linear(2, 2), Keeping(2, 2), Drawing(2, 2)), set()
    for _ in range(3):
        (model(torch.ones(2)).sum() + model[1].penalty).backward()
        states.add(torch.get_rng_state().numpy().tobytes())
    assert len(states) == 3


def test_what_is_read_is_ordinary_and_agrees_with_itself():
    scores, total = nn.Linear(2, 5)(torch.ones(7, 2)), torch.zeros(())
    assert scores.isfinite().all()
    assert not scores.isnan().any()
    assert not scores.sum() > 100
    assert not nn.Linear(1, HUGE)(torch.ones(HUGE, 1)).isnan().any()
    assert scores.argmax(1).bincount().sum() == len(scores.topk(2).indices) == len(scores.detach().numpy()) == 7
    total += scores.mean()
    assert type(total) is torch.Tensor
    assert 0 < total < 1
    assert hollow.numbers.were_read


def test_no_loop_waits_for_ever_on_a_hollow_value(monkeypatch):
    monkeypatch.setattr(hollow, "_MOST_COMPARISONS", 10)
    weight = nn.init.trunc_normal_(nn.Linear(3, 3).weight, std=0.01, a=-0.03, b=0.03)
    with pytest.raises(RuntimeError, match="a loop waits"):
        any(weight.sum() < 0 for _ in itertools.count())


def test_layers_that_need_more_than_their_shapes():
    layers = nn.ModuleList([nn.Linear(4, 4), nn.LSTM(4, 4), nn.Linear(4, 4)])
    nn.init.orthogonal_(nn.Linear(9, 2).weight)
    for _ in range(2):
        packed = nn.utils.rnn.pack_padded_sequence(layers[0](torch.ones(5, 2, 4)), [5, 3])
        loss = checkpoint.checkpoint(layers[2], layers[1](packed)[0].data, use_reentrant=False).unsqueeze_(0)
        assert loss.shape == (1, 8, 4)
        loss.sum().backward()
    assert 0 < torch.tensor([loss.detach().sum()] * 2).mean() < 1


def test_a_mistake_in_a_shape_is_still_an_error():
    with pytest.raises(RuntimeError):
        nn.Linear(3, 3)(torch.ones(2, 4))


def test_a_checkpoint_is_small_and_keeps_the_datas_state():
    model = copy.deepcopy(language_model()).to(torch.bfloat16)
    torch.save({"model": model.state_dict(), "position": torch.arange(3.0)}, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    model.load_state_dict(loaded["model"])
    assert file.tell() < 1 << 16
    assert loaded["position"].tolist() == [0, 1, 2]
    assert (loaded["model"]["1.table"].shape, model[1].table.dtype) == ((HUGE, HUGE), torch.bfloat16)


def test_weights_in_safetensors_are_not_read_and_data_is(tmp_path):
    files = pytest.importorskip("safetensors.torch")
    given = {"1.table": language_model()[1].table, "head.weight": torch.ones(2, 3), "features": torch.ones(2)}
    files.save_file(given, tmp_path / "file")
    loaded = files.load_file(tmp_path / "file")
    assert {name: each.shape for name, each in loaded.items()} == {name: each.shape for name, each in given.items()}
    assert [name for name in given if type(loaded[name]) is not Hollow] == ["features"]


@pytest.mark.parametrize(
    ("events", "groups"),
    [
        ([ModelParallel([0, 1]), ModelParallel([2, 3]), DataParallel()], [0, 0, 1, 1]),
        ([ModelParallel([0, 2]), ModelParallel([1, 3]), ModelParallel([0, 1])], [0, 0, 0, 0]),
        ([DataParallel([0, 2]), DataParallel([1, 3])], [0, 0, 1, 1]),
        ([DataParallel([0, 1]), DataParallel([2, 3]), DataParallel([0, 2])], []),
        ([DataParallel([0, 1, 2, 3])], []),
    ],
)
def test_groups_follow_from_how_the_model_is_spread(events, groups):
    assert groups_in(events, 4) == groups


@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
def test_a_recurrent_layer_turns_its_result_in_place(kind):
    embed, layer = nn.Embedding(9, 4), kind(4, 6, batch_first=True)
    result = layer(embed(torch.ones(3, 5, dtype=torch.long)))[0]
    nn.Linear(6, 2)(result).sum().backward()
    assert (result.shape, embed.weight.grad.shape) == ((3, 5, 6), (9, 4))
