"""Schedules that no name describes: simulated, saved, drawn and trained, or refused."""

import copy
import json
import random

import pytest
import torch
from torch import nn

import fxcost
from fxcost.errors import UsageError
from tests.runtime.ranks import assert_same_gradients, make_plan, mse, on_ranks, unsplit

# The last micro-batch goes back first, and only the first stage splits its backward.
LAST_FIRST = fxcost.Schedule(["0F0 0F1 0F2 0I2 0I0 0W0 0B1 0W2", "1F0 1F1 1F2 1B2 1B0 1B1"], name="last <first>")
DEADLOCK = ["0F0 0B0 0F1 0B1", "1F0 1F1 1B0 1B1"]


def net():
    return nn.Sequential(*(nn.Sequential(nn.Linear(6, 6), nn.Tanh()) for _ in range(6)))


def test_it_is_simulated_as_written():
    timeline = fxcost.simulate(LAST_FIRST, forward=[1, 1], backward=[2, 2], weight=[1, 1])
    ends = [[(f"{a.stage}{a.kind}{a.microbatch}", a.end) for a in own] for own in timeline.actions]
    assert ends[1] == [("1F0", 2), ("1F1", 3), ("1F2", 4), ("1B2", 7), ("1B0", 10), ("1B1", 13)]
    assert ends[0][3:] == [("0I2", 9), ("0I0", 12), ("0W0", 13), ("0B1", 16), ("0W2", 17)]


def test_it_is_planned_saved_and_drawn(tmp_path):
    x = torch.randn(6, 6)
    plan = fxcost.plan(net(), x, loss_fn=mse, target=x, schedule=LAST_FIRST, device="a100")
    for name in ("plan.json", "plan.html"):
        plan.save(tmp_path / name)
    loaded = fxcost.load(tmp_path / "plan.json")
    assert (loaded.schedule, loaded.ranks, loaded.microbatches) == ("last <first>", 2, 3)
    assert [action[:3] for action in loaded.actions(1)][3:] == [(1, "B", 2), (1, "B", 0), (1, "B", 1)]
    assert "last <first>" in str(loaded) and "last <first>" not in (tmp_path / "plan.html").read_text()
    again = fxcost.plan(net(), x, loss_fn=mse, target=x, schedule=[plan.actions(0), plan.actions(1)], device="a100")
    assert again.step_time == plan.step_time


@pytest.mark.parametrize(
    ("actions", "options", "words"),
    [
        (DEADLOCK, {}, "deadlock: rank 0 waits at 0B0 for 1B0, and rank 1 waits at 1F1 for 0F1"),
        (["0F0 0B0", "1F0"], {}, "stage 1 of the schedule runs F\\. It needs"),
        (["0F0 0W0 0I0"], {}, "runs F, W, I"),
        (["0F1 0F0 0B0 0B1"], {}, "0F1 before 0F0"),
        (["0F0 0B0", "2F0 2B0"], {}, "runs stage 1"),
        (["0F0", "0B0"], {}, "both run stage 0"),
        (["0F0 1F0 1B0 0B0", "2F0 2B0"], {}, "the same number"),
        (["0F0 0X0"], {}, "'0X0'"),
        ([], {}, "runs stage 0"),
        (["0F0 0B0"], {"ranks": 2}, "for 1 ranks, not 2"),
        (["0F0 0B0"], {"microbatches": 2}, "1 micro-batches, not 2"),
    ],
)
def test_a_faulty_one_is_refused_with_the_cause(actions, options, words):
    with pytest.raises(UsageError, match=words):
        fxcost.plan(net(), torch.randn(6, 6), schedule=actions, device="a100", **options)


def drawn(seed, ranks, count):
    """Two stages on each rank, placed at random. Any action whose inputs exist may come next."""
    draw = random.Random(seed)
    placement = draw.sample([*range(ranks)] * 2, 2 * ranks)
    actions = [[] for _ in range(ranks)]
    ready, done = [(0, "F", 0)], set()
    while ready:
        stage, kind, number = ready.pop(draw.randrange(len(ready)))
        kind = draw.choice("BI") if kind == "B" else kind
        actions[placement[stage]].append((stage, kind, number))
        done.add((stage, kind, number))
        if kind == "F":
            for at, next_number in ((stage + 1, number), (stage, number + 1)):
                needs = [(at - 1, "F", next_number), (at, "F", next_number - 1)]
                if at < 2 * ranks and next_number < count and all(n in done or min(n[0], n[2]) < 0 for n in needs):
                    ready.append((at, "F", next_number))
            ready += [(stage, "B", number)] * (stage == 2 * ranks - 1)
        elif kind != "W":
            ready += [(stage - 1, "B", number)] * (stage > 0) + [(stage, "W", number)] * (kind == "I")
    return fxcost.Schedule(actions)


def _train(path, seeds, options):
    replicas = options.get("data_parallel", 1)
    x = torch.randn(18 * replicas, 6)
    for schedule in (LAST_FIRST, *(drawn(seed, 2, 3) for seed in seeds)):
        model, planned = net(), x[: 6 * replicas]
        sizes = [size * replicas for size in (6, 4, 14)]  # as planned, shorter, and in three rounds
        references = [unsplit(model, x[:size], loss_fn=mse, target=x[:size])[0] for size in sizes]
        plan = make_plan(model, planned, loss_fn=mse, target=planned, schedule=schedule, **options)
        own = path.with_suffix(f".{torch.distributed.get_rank()}.json")
        plan.save(own)
        pipe = fxcost.load(own).pipeline(model, loss_fn=mse)
        for size, reference in zip(sizes, references, strict=True):
            model.zero_grad()
            pipe.step(x[:size], target=x[:size])
            assert_same_gradients(pipe, reference)

    plan = make_plan(
        net(), x[: 4 * replicas], loss_fn=mse, target=x[: 4 * replicas], microbatches=2, schedule="gpipe", **options
    )
    plan.save(own)
    saved = json.loads(own.read_text())
    saved["ranks"][0]["order"] = [0, 1, 0, 1]
    own.write_text(json.dumps(saved))
    with pytest.raises(UsageError, match="deadlock"):
        fxcost.load(own).pipeline(net(), loss_fn=mse)


class Lookups(nn.Module):
    def __init__(self):
        super().__init__()
        kinds = {}, {"padding_idx": -2}, {"sparse": True}
        self.tables = nn.ModuleList(nn.Embedding(5, 6, **kind) for kind in kinds)
        self.layers = net()

    def forward(self, ids):
        rows = sum(table(ids) for table in self.tables) + self.tables[0](ids.flip(1).int()).mul_(2)
        return nn.functional.linear(self.layers(rows), self.tables[1].weight)


def _train_lookups():
    model, ids, target = Lookups(), torch.randint(5, (8, 7)), torch.randn(8, 7, 5)
    reference, _ = unsplit(model, ids, loss_fn=mse, target=target)
    for per_rank, schedule in ((1, "zb-h1"), (2, "zbv")):
        options = {"schedule": schedule, "stages_per_rank": per_rank, "microbatches": 4}
        pipe = make_plan(model, ids, loss_fn=mse, target=target, **options).pipeline(
            own := copy.deepcopy(model), loss_fn=mse
        )
        pipe.step(ids, target=target)
        for name, _ in pipe.named_parameters(local=True):
            found, wanted = (each.get_parameter(name).grad for each in (own, reference))
            assert found.layout == wanted.layout
            torch.testing.assert_close(found.to_dense(), wanted.to_dense(), rtol=1e-4, atol=1e-7)


def test_a_split_backward_gives_padded_tied_and_sparse_embeddings_their_gradients():
    on_ranks(2, _train_lookups)


def test_they_train_with_the_eager_gradients(tmp_path):
    on_ranks(2, _train, tmp_path / "plan", range(3), {})


@pytest.mark.sweep
@pytest.mark.parametrize("shard", ["none", "state", "full"])
def test_with_replicas(tmp_path, shard):
    on_ranks(4, _train, tmp_path / "plan", range(10, 22), {"data_parallel": 2, "shard": shard}, timeout=280)
