"""Models and losses from a grammar: gradient, loss, metrics and buffers are the eager ones, or the step is refused."""

import collections
import copy
import warnings
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as f

from fxcost.errors import NotExact, TraceError, UsageError
from tests.runtime.alone import one_rank
from tests.runtime.ranks import assert_same_gradients, make_plan, on_ranks

# Each takes a (batch, time, feature) tensor and the (batch, time) labels, some of which are -1, to such a tensor.
BY_SAMPLE = {
    "tanh": lambda h, t: h.tanh(),
    "softmax over features": lambda h, t: h.softmax(-1) * 3,
    "cumsum over time": lambda h, t: h.cumsum(1) / 2,
    "roll over time": lambda h, t: h + h.roll(1, 1),
    "centred in time": lambda h, t: h - h.mean(1, keepdim=True) / 2,
    "layer norm": lambda h, t: f.layer_norm(h, h.shape[-1:]),
    "attention": lambda h, t: f.scaled_dot_product_attention(h[:, None], h[:, None], h[:, None])[:, 0],
    "einsum": lambda h, t: torch.einsum("btd,bsd,bse->bte", h, h, h) / 8,
    "flattened": lambda h, t: h.flatten(0, 1).sin().view_as(h),
    "flattened, time first": lambda h, t: (
        h.transpose(0, 1).flatten(0, 1).cos().unflatten(0, (h.shape[1], -1)).transpose(0, 1)
    ),
    "batch last": lambda h, t: h.permute(2, 1, 0).softmax(0).permute(2, 1, 0),
    "one row for each sample": lambda h, t: f.normalize(h.reshape(len(h), -1)).view_as(h),
    "over the size": lambda h, t: h * 8 / len(h),
    "plus the size": lambda h, t: h + h.shape[0] / 16,
    "masked": lambda h, t: h * (t >= 0)[..., None],
    "over the count": lambda h, t: h * 20 / (t >= 0).sum(),
    "written through a mask": lambda h, t: h.index_put((t < 0,), h.new_ones(())),
    "written through a view": lambda h, t: (g := h.clone(), g[:, 0].mul_(2))[0],
    "a constant for each sample": lambda h, t: torch.cat([torch.arange(4.0).expand(len(h), 1, 4), h[:, 1:]], 1),
    "by row numbers": lambda h, t: h + h[torch.arange(len(h)), t[:, 0].abs() % 3][:, None],
    "looped": lambda h, t: torch.stack([row - row.mean() / 2 for row in h]),
    "repeated": lambda h, t: h.repeat_interleave(2, 0).sin().view(len(h), 2, *h.shape[1:]).sum(1),
    "tiled": lambda h, t: torch.add(*h.repeat(2, 1, 1).sin().chunk(2)),
}
ALONG_THE_BATCH = {
    "roll": lambda h, t: h + h.roll(1, 0),
    "flip": lambda h, t: h * h.flip(0),
    "centred": lambda h, t: h - h.mean(0),
    "over its norm": lambda h, t: h / h.norm(),
    "over its largest": lambda h, t: h / h.detach().amax(),
    "softmax": lambda h, t: h.softmax(0),
    "cumsum": lambda h, t: h.cumsum(0),
    "sorted": lambda h, t: h.sort(0).values,
    "by position": lambda h, t: h * torch.arange(1, len(h) + 1)[:, None, None],
    "the first sample": lambda h, t: h + h[0],
    "the last sample's labels": lambda h, t: h * t[-1, :, None],
    "halves swapped": lambda h, t: torch.cat(h.chunk(2)[::-1]),
    "a view across samples": lambda h, t: h.reshape(h.shape[1], len(h), -1).transpose(0, 1),
    "flattened and rolled": lambda h, t: h.flatten(0, 1).roll(1, 0).view_as(h),
    "similarities": lambda h, t: torch.einsum("atd,btd,bte->ate", h, h, h) / 8,
    "shifted by the size": lambda h, t: h.roll(len(h) // 2, 2),
    "running in a loop": lambda h, t: torch.stack([h[: at + 1].sum(0) for at in range(len(h))]),
    "batch norm": lambda h, t: f.batch_norm(h.transpose(1, 2), None, None, training=True).transpose(1, 2),
}
# Each takes the same to a scalar.
REDUCTIONS = {
    "mean": lambda h, t: h.square().mean(),
    "sum": lambda h, t: h.sin().sum(),
    "batch first, then the rest": lambda h, t: h.exp().sum(0).mean(),
    "the rest, then the batch": lambda h, t: h.logsumexp((1, 2)).mean(0),
    "cross-entropy": lambda h, t: f.cross_entropy(h.transpose(1, 2), t, ignore_index=-1, label_smoothing=0.1),
    "summed cross-entropy": lambda h, t: f.cross_entropy(
        h.flatten(0, 1), t.flatten(), ignore_index=-1, reduction="sum"
    ),
    "selected": lambda h, t: h[t >= 0].square().mean(),
    "selected cross-entropy": lambda h, t: f.cross_entropy(h[t > 0], t[t > 0]),
    "over an item": lambda h, t: (h.square().sum(-1) * (t >= 0)).sum() / (t >= 0).sum().item(),
    "batchmean": lambda h, t: f.kl_div(h.log_softmax(-1), f.one_hot(t.abs(), 4).float(), reduction="batchmean"),
    "huber": lambda h, t: f.smooth_l1_loss(h[..., 0], t.float()),
    "a loop": lambda h, t: sum(row.square().mean() for row in h),
}
MIXING_REDUCTIONS = {
    "norm": lambda h, t: h.norm(),
    "variance": lambda h, t: h.var(),
    "top-k": lambda h, t: h.flatten().topk(3).values.sum(),
    "dice": lambda h, t: (h.sigmoid() * (t > 0)[..., None]).sum() / h.sigmoid().sum(),
    "the first half": lambda h, t: h[: max(len(h) // 2, 1)].square().mean(),
    "median": lambda h, t: h.sum((1, 2)).median(),
}
# Each takes a scalar and the labels to a scalar.
SCALINGS = {
    "as it is": lambda s, t: s,
    "affine": lambda s, t: 1 - 3 * s,
    "over the size": lambda s, t: s / len(t),
    "times the elements": lambda s, t: s * t.numel(),
    "over the count": lambda s, t: s / (t >= 0).sum(),
    "stacked with a constant": lambda s, t: torch.stack([s, torch.tensor(2.0)]).mean(),
}
MIXING_SCALINGS = {
    "square": lambda s, t: s * s,
    "log": lambda s, t: s.abs().log1p(),
    "clamp": lambda s, t: s.clamp(max=1.2),
}
METRICS = {
    "largest": lambda h, t: h.max(),
    "median": lambda h, t: h.median(),
    "for each sample": lambda h, t: h.mean((1, 2)),
    "accuracy": lambda h, t: (h.argmax(-1) == t).sum() / (t >= 0).sum(),
    "deviation": lambda h, t: h.std(0),
}
# Each takes a buffer of four numbers, and what enters the last layer.
UPDATES = {
    "none": lambda b, h: b,
    "a counter": lambda b, h: b.add_(1),
    "a running mean": lambda b, h: b.lerp_(h.mean((0, 1)), 0.5),
    "a count of choices": lambda b, h: b.add_(f.one_hot(h.argmax(-1), 4).sum((0, 1))),
    "the largest so far": lambda b, h: b.copy_(torch.maximum(b, h.amax((0, 1)))),
    "one entry": lambda b, h: b[1].sub_(h.var()),
}
EVERY = BY_SAMPLE | ALONG_THE_BATCH, REDUCTIONS | MIXING_REDUCTIONS, SCALINGS | MIXING_SCALINGS


class Case(NamedTuple):
    layers: list[str]
    after_the_layers: list[str]
    terms: list[tuple[str, str]]
    metric: str
    update: str
    microbatches: int
    seed: int

    @property
    def mixes_inside(self):
        return not all(name in BY_SAMPLE for name in self.layers)


@st.composite
def cases(draw):
    separable = BY_SAMPLE, REDUCTIONS, SCALINGS
    layers, reductions, scalings = draw(st.sampled_from([separable, EVERY, EVERY]))
    inside = draw(st.sampled_from([BY_SAMPLE, layers]))
    term = st.tuples(st.sampled_from(list(reductions)), st.sampled_from(list(scalings)))
    return Case(
        layers=draw(st.lists(st.sampled_from(list(inside)), max_size=3)),
        after_the_layers=draw(st.lists(st.sampled_from(list(layers)), max_size=2)),
        terms=draw(st.lists(term, min_size=1, max_size=2)),
        metric=draw(st.sampled_from(list(METRICS))),
        update=draw(st.sampled_from(list(UPDATES))),
        microbatches=draw(st.sampled_from([2, 4, 8])),
        seed=draw(st.integers(0, 999)),
    )


def generated(count):
    found = []

    @settings(max_examples=count, phases=[Phase.generate])
    @given(cases())
    def keep(case):
        found.append(case)

    keep()
    return found


class Model(nn.Module):
    def __init__(self, case):
        super().__init__()
        self.first, self.last, self.case = nn.Linear(4, 4), nn.Linear(4, 4), case
        self.register_buffer("state", torch.zeros(4))

    def forward(self, x, labels):
        h = self.first(x)
        for name in self.case.layers:
            h = EVERY[0][name](h, labels)
        shift = self.state.clone() / 10
        UPDATES[self.case.update](self.state, h.detach())
        return self.last(h + shift)


def outcome(case, options):
    """Two steps, so that the second reads the buffer that the first has left."""
    torch.manual_seed(case.seed)
    model = Model(case).double()
    reference = copy.deepcopy(model)
    x, labels = torch.randn(8, 3, 4, dtype=torch.float64), torch.randint(-1, 4, (8, 3))

    def loss_fn(h, t):
        for name in case.after_the_layers:
            h = EVERY[0][name](h, t)
        loss = sum(EVERY[2][scaling](EVERY[1][reduction](h, t), t) for reduction, scaling in case.terms)
        return {"loss": loss, "metric": METRICS[case.metric](h, t)}

    options = {"microbatches": case.microbatches} | options
    try:
        pipe = make_plan(model, (x, labels), loss_fn=loss_fn, target=labels, **options).pipeline(model)
        for _ in range(2):
            pipe.step((x, labels), target=labels)
            expected = loss_fn(reference(x, labels), labels)
            expected["loss"].backward()
            torch.testing.assert_close(pipe.metrics, expected, rtol=1e-5, atol=1e-6, equal_nan=True)
    except (NotExact, TraceError, UsageError) as error:
        return f"refused: {error}"
    if all(each.grad.isfinite().all() for each in reference.parameters()):
        if max(each.grad.abs().max() for each in reference.parameters()) > 1e-6:
            assert_same_gradients(pipe, reference)
        if "state" in pipe.state_dict():
            torch.testing.assert_close(model.state, reference.state)
    return "exact"


def outcomes(cases, options):
    """The refusals that should not be, and how often each outcome came."""
    warnings.simplefilter("ignore")
    counts, needless = collections.Counter(), []
    is_exact_inside = options.get("microbatches") == 1
    for case in cases:
        try:
            found = outcome(case, options)
        except Exception as error:
            error.add_note(f"in {case}, {options}, on rank {dist.get_rank()}")
            raise
        counts["mixes inside" if case.mixes_inside else "does not", found.partition(":")[0]] += 1
        if found != "exact" and (is_exact_inside or not case.mixes_inside):
            needless.append((case, found))
    return needless, counts


ON_REPLICAS = {"data_parallel": 2, "microbatches": 1}


def test_nothing_is_wrong_and_only_mixing_inside_the_model_is_refused():
    with one_rank(), warnings.catch_warnings():
        needless, counts = outcomes(generated(40), {})
    assert not needless and counts["mixes inside", "refused"] and counts["does not", "exact"] > 20


@pytest.mark.sweep
def test_replicas_with_one_micro_batch_each_are_never_refused():
    for needless, counts in on_ranks(2, outcomes, generated(20), ON_REPLICAS):
        assert not needless and counts["mixes inside", "exact"]


@pytest.mark.sweep
@pytest.mark.timeout(3000)
def test_two_thousand_cases():
    with one_rank(), warnings.catch_warnings():
        needless, counts = outcomes(generated(2000), {})
    print(counts)
    assert not needless


@pytest.mark.sweep
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("processes", "options"),
    [(2, ON_REPLICAS), (2, {"data_parallel": 2, "microbatches": 2, "shard": "full"}), (4, ON_REPLICAS)],
)
def test_on_meshes(processes, options):
    needless, counts = on_ranks(processes, outcomes, generated(600 // processes), options, timeout=1700)[0]
    print(counts)
    assert not needless
