import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxcost
from fxcost.hardware.catalogue import resolve_device
from fxcost.ir.specs import TensorSpec
from fxcost.kernels.operands import arguments_for, batch_norm_runner, random_tensor, runner_for
from fxcost.passes.estimate_time import step_calls
from tests import zoo
from tests.oracle import tensors_in


def calls_of(model, args, kwargs, device, **options):
    graph = fxcost.analyze(model, args, kwargs, device=device, **options).graph_module
    return [call for call, _ in step_calls(graph, resolve_device(device)).distinct() if not call.op.is_view]


def assert_runs(calls, device):
    assert calls
    for call in calls:
        results = tensors_in(runner_for(call, arguments_for(call, torch.device(device)))())
        if "empty" not in call.op.name():
            assert not any(result.isnan().any() for result in results), call


@pytest.mark.parametrize("name", zoo.MODELS)
def test_every_op_of_a_model_runs_on_made_up_data(name, device):
    assert_runs(calls_of(*zoo.build(name, dropout=0.1), device), device)


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.GRU(4, 5, bidirectional=True)

    def forward(self, x):
        return self.layer(nn.utils.rnn.pack_padded_sequence(x, [5, 2, 1]))[1]


INDEX = torch.zeros(3, 2, dtype=torch.int64)
CASES = {
    "lstm": (nn.LSTM(4, 6, 2, batch_first=True, proj_size=3), (3, 5, 4)),
    "packed": (Packed(), (5, 3, 4)),
    "cell": (nn.LSTMCell(4, 6), (3, 4)),
    "indexing": (lambda x: (x[INDEX, INDEX], x.gather(1, INDEX), x.index_select(1, INDEX[0]), x.take(INDEX)), (3, 2)),
    "scatter": (lambda x: (x.scatter_add(1, INDEX, x), x.topk(1)[0], x.sort()[0], x.max(0)[0]), (3, 2)),
    "pooling": (lambda x: (F.max_pool2d(x, 3, 2, 1), F.adaptive_max_pool2d(x, 2), F.interpolate(x, 9)), (2, 3, 7, 7)),
    "domains": (lambda x: (x.log(), x.rsqrt(), x**0.3, F.binary_cross_entropy(x, x.detach())), (3, 2)),
}


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("name", CASES)
def test_ops_that_need_valid_data_get_it(name, device):
    model, shape = CASES[name]
    assert_runs(calls_of(model, torch.rand(shape, requires_grad=True), None, device), device)


def test_batch_norm_as_a_gpu_runs_it_matches_the_traced_calls():
    calls = calls_of(nn.BatchNorm2d(3), torch.rand(2, 3, 4, 4, requires_grad=True), None, "h100")
    forward, backward = (call for call in calls if "batch_norm" in call.op.name())
    given = arguments_for(forward, torch.device("cpu"))
    torch.testing.assert_close(batch_norm_runner(given)(), runner_for(forward, given)()[0])
    gradients = batch_norm_runner(arguments_for(backward, torch.device("cpu")))()
    assert tuple(map(TensorSpec.of, gradients)) == backward.outputs


def test_indices_cover_their_table():
    (call,) = calls_of(nn.Embedding(50, 4), torch.zeros(2000, dtype=torch.int64), None, "cpu", backward=False)
    assert arguments_for(call, torch.device("cpu"))["indices"].unique().tolist() == list(range(50))


def test_layouts_are_kept():
    for tensor in (
        torch.empty(3, 4).T,
        torch.empty(4).expand(3, 4),
        torch.empty(1200, 1000)[:, ::2],
        torch.empty(0, 2),
    ):
        assert TensorSpec.of(random_tensor(TensorSpec.of(tensor), torch.device("cpu"))) == TensorSpec.of(tensor)
