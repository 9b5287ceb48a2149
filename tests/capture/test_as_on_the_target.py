"""A trace for a GPU that is not here follows what the model would do on it."""

import subprocess
import sys

import pytest
import torch
from torch import nn

import fxcost
from fxcost.errors import FxcostWarning

pytestmark = pytest.mark.filterwarnings("ignore:.*Disabling autocast", "ignore:flex_attention called")
no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="it is about a machine with no GPU")


def on_h100(model, *args, **options):
    return fxcost.analyze(model, args, device="h100", measurements=None, **options)


def dtypes(report):
    return [op.shape.partition("[")[0] for op in report.ops]


@pytest.fixture
def layer():
    with fxcost.MetaTensorMode():
        return nn.Linear(4096, 4096), torch.empty(4096, 4096)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("where", ["cuda", None])
def test_autocast_inside_the_model(layer, dtype, where):
    linear, x = layer

    def model(x):
        with torch.autocast(where or x.device.type, dtype):
            return linear(x)

    assert on_h100(model, x).forward == on_h100(linear, x, autocast=dtype).forward
    assert not torch.is_autocast_enabled("cuda")
    assert not torch.is_autocast_enabled("cpu")


def test_autocast_switched_off_inside_autocast(layer):
    linear, x = layer

    def model(x):
        with torch.autocast("cuda", torch.bfloat16):
            with torch.autocast(x.device.type, enabled=False):
                x = linear(x)
            x = linear(x)
        return x.float() @ linear.weight

    assert dtypes(on_h100(model, x)) == ["f32", "bf16", "f32", "f32"]


@no_gpu
def test_autocast_that_torch_has_switched_off(layer):
    linear, x = layer
    expected = on_h100(linear, x, autocast="bf16").forward
    with pytest.warns(FxcostWarning, match="costed as on"), torch.autocast("cuda", torch.bfloat16):
        assert on_h100(linear, x).forward == expected
    with pytest.warns(FxcostWarning, match="costed as on"):
        assert on_h100(torch.autocast("cuda", torch.bfloat16)(linear.forward), x).forward == expected


@pytest.mark.parametrize(
    "asks",
    [
        lambda x: x.is_cuda,
        lambda x: x.device.type == "cuda",
        lambda x: not torch.ones(2, device=x.device).is_cpu,
        lambda x: x.is_cuda and x.cpu().is_cpu,
        pytest.param(lambda x: x.is_cuda and torch.cuda.get_device_capability(x.device) == (9, 0), marks=no_gpu),
    ],
)
def test_the_model_sees_the_target(asks):
    def model(x):
        return x @ x.to(x.device) if asks(x) else x + 1

    x = torch.ones(4, 4)
    assert on_h100(model, x, backward=False).forward.macs == 64
    assert fxcost.analyze(model, x, device="cpu", backward=False).forward.macs == 0


@no_gpu
def test_code_that_needs_the_driver_gives_way_to_the_cpus():
    def model(x):
        if x.is_cuda:
            torch.cuda.synchronize()
        return x @ x

    with pytest.warns(FxcostWarning, match="needs a real one"):
        assert on_h100(model, torch.ones(4, 4), backward=False).forward.macs == 64


def test_a_packed_sequence_keeps_its_sizes_on_the_host():
    lstm = nn.LSTM(8, 8)
    report = on_h100(lambda x: lstm(nn.utils.rnn.pack_padded_sequence(x, [3, 1]))[0].data, torch.ones(3, 2, 8))
    assert report.forward.macs == 4 * 32 * 16


@pytest.mark.parametrize(
    "make",
    [
        lambda ids: torch.tensor([ids.max() + 1]),
        lambda ids: torch.as_tensor([[ids[0], 2.5], [1, ids[1:2]]]),
        lambda ids: torch.tensor(data=[ids.max()]),
        lambda ids: ids.new_tensor((ids.sum(), 3.0)),
        lambda ids: torch.tensor([ids.min(), 1], dtype=torch.float64, device=ids.device),
    ],
)
def test_a_tensor_made_of_tensors(make):
    graph, other = fxcost.trace(make, torch.arange(4)), torch.tensor([7, 2, 9, 4])
    torch.testing.assert_close(graph(other), make(other))


def test_flex_attention_is_timed_by_the_blocks_that_run():
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    length = 4000
    q = torch.empty(8, 32, length, 128, dtype=torch.bfloat16, device="meta", requires_grad=True)

    def cost(allows):
        mask = create_block_mask(lambda b, h, i, j: allows(i, j), None, None, length, length, device="cpu")
        report = on_h100(lambda q: flex_attention(q, q, q, block_mask=mask), q, discount_masked=True)
        positions = torch.arange(length)
        assert report.forward.macs == 8 * 32 * 256 * int(allows(positions[:, None], positions).sum())
        return report.forward.time

    # Of 32 × 32 blocks, these masks let 528 and 93 run. The window is bound by reading its operands.
    full, causal = cost(lambda i, j: i >= 0 * j), cost(lambda i, j: i >= j)
    window = cost(lambda i, j: (i >= j) & (i - j < 256))
    assert causal / full == pytest.approx(528 / 1024, rel=0.1)
    assert 93 / 1024 < window / full < 0.25


@pytest.mark.parametrize("extra", ["attention_mask", "position_ids"])
def test_an_input_that_the_eager_model_drops_costs_nothing(extra):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(num_hidden_layers=2, num_key_value_heads=8, use_cache=False)
    with fxcost.MetaTensorMode():
        model = transformers.LlamaForCausalLM(config).bfloat16()
    ids = torch.zeros(1, 16384, dtype=torch.long)
    plain = torch.ones_like(ids) if extra == "attention_mask" else torch.arange(16384)[None]

    def step(**more):
        return fxcost.analyze(model, (), {"input_ids": ids, "labels": ids, **more}, device="h100").step_time

    assert step(**{extra: plain}) == pytest.approx(step(), rel=0.005)
    assert step(**{extra: plain.index_fill(1, torch.tensor([0, 9]), 0)}) > 1.05 * step()


@pytest.mark.skipif(sys.platform != "linux", reason="the unit of ru_maxrss differs")
def test_a_check_on_positions_does_not_grow_with_the_batch():
    code = """
import resource, torch, fxcost
def model(x):
    positions = torch.arange(x.shape[1], device=x.device).expand(len(x), -1)
    starts = (torch.diff(positions, prepend=positions[:, :1] - 1, dim=-1) != 1).cumsum(-1)
    assert (starts[:, -1] == 0).all()
    return x + 1
for batch in (2, 1024):
    fxcost.analyze(model, torch.empty(batch, 131072, device="meta"), device="h100", backward=False)
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""
    small, large = map(int, subprocess.check_output([sys.executable, "-c", code], timeout=120).split())
    assert large - small < 64 * 1024


def test_attention_sinks_and_experts_take_their_gpu_paths():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_local_experts": 4}
    config = transformers.GptOssConfig(**sizes, num_hidden_layers=2, use_cache=False)
    with fxcost.MetaTensorMode():
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="flex_attention")
    ids = torch.zeros(1, 256, dtype=torch.long)
    report = fxcost.analyze(model.bfloat16(), (), {"input_ids": ids, "labels": ids}, device="h100")
    attention = [op.forward.macs for op in report.ops if op.op == "flex_attention"]
    assert attention == [2 * 256 * 256 * config.num_attention_heads * config.head_dim] * 2
