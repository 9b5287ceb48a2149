"""Models and losses from a grammar: the pipeline's gradient is the eager one, or there is a warning or an error."""

import collections
from typing import NamedTuple

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as f

from fxcost.errors import FxcostError
from tests.runtime.alone import one_rank, trial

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
EVERY = BY_SAMPLE | ALONG_THE_BATCH, REDUCTIONS | MIXING_REDUCTIONS, SCALINGS | MIXING_SCALINGS


class Case(NamedTuple):
    layers: list[str]
    terms: list[tuple[str, str]]
    microbatches: int
    seed: int

    @property
    def is_separable(self):
        terms = all(reduction in REDUCTIONS and scaling in SCALINGS for reduction, scaling in self.terms)
        return terms and all(name in BY_SAMPLE for name in self.layers)


@st.composite
def cases(draw):
    layers, reductions, scalings = draw(st.sampled_from([(BY_SAMPLE, REDUCTIONS, SCALINGS), EVERY]))
    term = st.tuples(st.sampled_from(list(reductions)), st.sampled_from(list(scalings)))
    return Case(
        layers=draw(st.lists(st.sampled_from(list(layers)), max_size=3)),
        terms=draw(st.lists(term, min_size=1, max_size=2)),
        microbatches=draw(st.sampled_from([2, 4, 8])),
        seed=draw(st.integers(0, 999)),
    )


class Model(nn.Module):
    def __init__(self, case):
        super().__init__()
        self.first, self.last, self.layers = nn.Linear(4, 4), nn.Linear(4, 4), case.layers

    def forward(self, x, labels):
        h = self.first(x)
        for name in self.layers:
            h = EVERY[0][name](h, labels)
        return self.last(h)


def outcome(case):
    torch.manual_seed(case.seed)
    x, labels = torch.randn(8, 3, 4, dtype=torch.float64), torch.randint(-1, 4, (8, 3))

    def loss_fn(h, t):
        return sum(EVERY[2][scaling](EVERY[1][reduction](h, t), t) for reduction, scaling in case.terms)

    try:
        found = trial(Model(case).double(), (x, labels), labels, loss_fn, microbatches=case.microbatches)
    except FxcostError:
        return "refused"
    if found.when_planning or found.when_training:
        return "warned"
    assert found.error < 1e-5, f"silently wrong: {case}"
    return "exact"


def run(count):
    """How often each outcome came, among the separable cases and the others."""
    outcomes = collections.defaultdict(list)

    @settings(max_examples=count, phases=[Phase.generate])
    @given(cases())
    def check(case):
        outcomes[case.is_separable, outcome(case)].append(case)

    with one_rank():
        check()
    return outcomes


def false_alarms(outcomes):
    alarms = outcomes[True, "warned"] + outcomes[True, "refused"]
    return alarms, len(alarms) / (len(alarms) + len(outcomes[True, "exact"]))


def test_nothing_is_silently_wrong():
    outcomes = run(60)
    assert outcomes[False, "warned"] and len(outcomes[True, "exact"]) > 10 * len(false_alarms(outcomes)[0])


@pytest.mark.sweep
@pytest.mark.timeout(1800)
def test_two_thousand_cases():
    outcomes = run(2000)
    print({key: len(found) for key, found in outcomes.items()})
    alarms, share = false_alarms(outcomes)
    assert share < 0.02, alarms[:10]
