"""A broad sample of torch: each case has no unknown op, replays with its gradients, and traces without data."""

import copy

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Categorical, Normal, kl_divergence

import fxcost
from tests import oracle


class Scaled(nn.Module):
    """`function` of a scaled input, so that a parameter's gradient passes through it."""

    def __init__(self, function, inner=None):
        super().__init__()
        self.function, self.inner, self.scale = function, inner, nn.Parameter(torch.ones(()))

    def forward(self, x):
        return self.function(*([self.inner] if self.inner else []), x * self.scale)


INDEX = torch.tensor([[0, 1, 1, 3]] * 4)
ACTIVATIONS = (F.relu6, F.selu, F.softplus, F.mish, F.hardswish, F.logsigmoid, F.glu, F.rrelu, F.softmin, F.normalize)
ENCODER = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2).eval()
CASES = {
    "transformer": (lambda m, x: m(x[None], x[None, :3]), nn.Transformer(4, 2, 1, 1, 8, batch_first=True)),
    "padded encoder": (lambda m, x: m(x[None], src_key_padding_mask=x[:1] > 0.5), ENCODER),
    "instance norm": (lambda m, x: m(x[None]), nn.InstanceNorm1d(4, affine=True, track_running_stats=True)),
    "embeddings": (lambda m, x: m(INDEX) * x, nn.EmbeddingBag(4, 4, max_norm=1.0)),
    "same padding": (lambda m, x: m(x[None]), nn.Conv2d(1, 2, 2, padding="same", padding_mode="reflect")),
    "spectral norm": (lambda m, x: m(x), nn.utils.spectral_norm(nn.Linear(4, 4))),
    "scripted": (lambda m, x: m(x), torch.jit.script(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))),
    "functional call": (lambda m, x: torch.func.functional_call(m, {"weight": m.weight * 2}, x), nn.Linear(4, 4)),
    "activations": (lambda x: [each(x) for each in ACTIVATIONS],),
    "sampling": (lambda x: (F.gumbel_softmax(x, hard=True), Normal(x, 1).rsample(), Categorical(logits=x).entropy()),),
    "divergence": (lambda x: kl_divergence(Normal(x, x.exp()), Normal(0, 1)),),
    "spectra": (lambda x: torch.fft.irfft2(torch.fft.rfft2(x).conj() * torch.polar(x[:, :3], x[:, 1:])),),
    "products": (lambda x: torch.tensordot(x, x, 1) + torch.outer(x[0], x[1]) + torch.linalg.multi_dot([x, x, x]),),
    "solvers": (lambda x: torch.linalg.solve(x, x.T) + x.inverse() + torch.linalg.cholesky(x @ x.T + torch.eye(4)),),
    "factors": (lambda x: (torch.cholesky_solve(x, x.tril() + 1), torch.linalg.lu_factor(x)[0]),),
    "heavy tails": (lambda x: x + torch.empty(4).cauchy_() * torch.empty(4).log_normal_().geometric_(0.5),),
    "legacy": (lambda x: x.type(torch.FloatTensor) + x.new(4).zero_() + torch.FloatTensor(4).fill_(1) + x.new([1.0]),),
    "numpy": (lambda x: x * torch.from_numpy(numpy.ones(4, "float32")) * numpy.sqrt(4) + torch.tensor(x.shape).sum(),),
    "resampling": (lambda x: [F.interpolate(x[None, None], 6, mode=mode) for mode in ("nearest", "bicubic", "area")],),
    "warping": (lambda x: F.grid_sample(x[None, None], F.affine_grid(x[None, :2, :3], (1, 1, 3, 3))),),
    "windows": (lambda x: (F.fold(F.unfold(x[None], 2), 4, 2), F.adaptive_max_pool2d(x[None], 3), F.max_pool1d(x, 2)),),
    "losses": (lambda x: (F.cross_entropy(x, INDEX[0], label_smoothing=0.1), F.multi_margin_loss(x, INDEX[0])),),
    "distances": (lambda x: (F.huber_loss(x, x.T), F.kl_div(x, x.exp()), F.pdist(x), torch.cdist(x, x.T, p=1)),),
    "reductions": (lambda x: (x.var(0), x.cumsum(0), x.logsumexp(1), x.norm(), x.sort()[0], x.topk(2)[0], x.trace()),),
    "indexing": (lambda x: (x.scatter_add(1, INDEX, x), x.gather(1, INDEX), x[INDEX], x.masked_scatter(INDEX > 0, x)),),
    "inspection": (lambda x: (str(x), f"{x.mean():.2f}", x.is_cuda, x.nbytes, copy.deepcopy(x.detach()), x.exp())[-1],),
    "profiled": (torch.profiler.record_function("name")(torch.exp),),
}


@pytest.mark.filterwarnings("ignore::UserWarning", "error::fxcost.errors.FxcostWarning")
@pytest.mark.parametrize("name", CASES)
def test_case(name):
    model, args = Scaled(*CASES[name]), (torch.rand(4, 4),)
    report = fxcost.analyze(model, args, device="cpu")
    on_gpu = fxcost.analyze(model, args[0].to("meta"), device="h100")
    assert not report.unknown_ops and not on_gpu.unknown_ops
    state = copy.deepcopy(model.state_dict())
    expected = oracle.gradients(model, model, args)
    model.load_state_dict(state)
    torch.testing.assert_close(oracle.gradients(report.graph_module, model, args), expected)
    for each in (report, on_gpu):
        assert (each.forward.macs, each.backward.macs) == oracle.real_macs(model, args)
