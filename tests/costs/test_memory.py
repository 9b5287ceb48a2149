"""Memory against real runs on the CPU, and against formulas for CUDA."""

import functools
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxcost
from fxcost.probing import autocast as autocast_lists
from fxcost.torch_compat.autocasting import cuda_autocast_names
from tests import oracle, zoo
from tests.capture.test_trace import Around


def linear(width=256):
    return nn.Linear(width, width, bias=False)


def memory(model, *args, device="cpu", **options):
    return fxcost.analyze(model, args, device=device, **options).memory


@pytest.mark.parametrize("device", ["cpu", "h100"])
class TestCasesThatOthersGotWrong:
    def test_three_readers_save_one_storage(self, device):
        layers = [linear() for _ in range(3)]
        assert memory(lambda x: [each(x) for each in layers], torch.randn(4, 16, 256), device=device).saved == 65_536

    def test_a_row_keeps_its_whole_storage_alive(self, device):
        layer = linear()
        assert memory(lambda x: layer((x + 1)[3]), torch.randn(64, 256), device=device).saved == 65_536

    @pytest.mark.parametrize("in_place", [False, True])
    def test_relu_saves_its_output(self, device, in_place):
        assert memory(nn.Sequential(linear(), nn.ReLU(in_place)), torch.randn(64, 256), device=device).saved == 131_072

    def test_a_reused_layer(self, device):
        found = memory(nn.Sequential(*[linear()] * 10), torch.randn(64, 256), device=device)
        assert (found.saved, found.params, found.grads) == (655_360, 262_144, 262_144)

    def test_a_tied_embedding(self, device):
        model = nn.Sequential(nn.Embedding(1000, 64), nn.Linear(64, 1000, bias=False))
        model[1].weight = model[0].weight
        found = memory(model, torch.zeros(4, dtype=torch.long), device=device, optimizer="sgd-momentum")
        assert (found.params, found.grads, found.optimizer) == (256_000,) * 3

    def test_autocast_saves_the_cast_weight(self, device):
        x = torch.randn(64, 256, requires_grad=True)
        assert memory(linear(), x, device=device, autocast=torch.bfloat16).saved == 163_840


def assert_matches(model, args, kwargs=None, optimizer=None, build=None, autocast=None, backward=True):
    found = fxcost.analyze(
        model, args, kwargs, device="cpu", optimizer=optimizer, autocast=autocast, backward=backward
    ).memory
    real = oracle.real_memory(model, args, kwargs, build and build(model.parameters()), autocast, backward)
    assert found.saved == pytest.approx(real.saved, rel=0.01)
    assert found.peak == pytest.approx(real.peak, rel=0.03)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", zoo.MODELS)
@pytest.mark.parametrize("variant", ["adamw", "autocast", "checkpoint", "frozen", "inference"])
def test_real_models(name, variant):
    model, args, kwargs = zoo.build(name, batch=8, dropout=0.1)
    if variant == "checkpoint":
        getattr(model, "gradient_checkpointing_enable", getattr(model, "set_grad_checkpointing", dict))()
    if variant == "frozen":
        for param in list(model.parameters())[:10]:
            param.requires_grad_(False)
    options = {
        "adamw": {"optimizer": "adamw", "build": torch.optim.AdamW},
        "autocast": {"autocast": torch.bfloat16},
        "inference": {"backward": False},
    }
    assert_matches(model, args, kwargs, **options.get(variant, {}))


@pytest.mark.parametrize(
    "body",
    [
        lambda m, x: (m.b(x).exp().sum().detach(), m.a(x).tanh())[1],
        lambda m, x: {"loss": m.a(x).tanh().sum(), "unused": m.b(x).exp().exp()},
        lambda m, x: torch.utils.checkpoint.checkpoint(lambda y: m.b(y).exp().sin(), m.a(x), use_reentrant=True),
    ],
)
def test_dead_branches_and_reentrant_checkpoints(body):
    model, x = Around(body), (torch.randn(4096, 8),)
    found, real = memory(model, *x, optimizer=None), oracle.real_memory(model, x)
    assert found.saved == real.saved
    assert found.peak == pytest.approx(real.peak, rel=0.03)


@pytest.mark.parametrize(
    ("optimizer", "build"),
    [
        ("sgd", torch.optim.SGD),
        ("sgd-momentum", functools.partial(torch.optim.SGD, momentum=0.9)),
        ("adam", torch.optim.Adam),
        ("AdamW", torch.optim.AdamW),
        (fxcost.Optimizer("adamw", form="foreach"), functools.partial(torch.optim.AdamW, foreach=True)),
        (fxcost.Optimizer("adamw", form="fused"), functools.partial(torch.optim.AdamW, fused=True)),
        ("adafactor", torch.optim.Adafactor),
        (fxcost.Optimizer("adafactor", form="foreach"), functools.partial(torch.optim.Adafactor, foreach=True)),
    ],
)
def test_optimizers_where_their_step_is_the_peak(optimizer, build):
    model = nn.Sequential(nn.Linear(128, 256, bias=False), nn.Linear(256, 512), nn.Linear(512, 64))
    assert_matches(model, (torch.randn(1, 128),), optimizer=optimizer, build=build)


@pytest.mark.parametrize("norm", [nn.GroupNorm(64, 64), nn.LayerNorm(998), nn.BatchNorm1d(64)])
def test_a_norm_with_fp32_weights_keeps_a_16_bit_input_in_16_bits(norm):
    model = nn.Sequential(nn.Conv1d(1, 64, 3), norm, nn.GELU())
    assert_matches(model, (torch.randn(2, 1, 1000),), autocast=torch.bfloat16)


def test_master_weights_make_eighteen_bytes_a_parameter():
    """2 for the copy, and 4 each for the master, its gradient and Adam's two moments."""
    optimizer = fxcost.Optimizer("adamw", master_weights=True)
    found = memory(linear().bfloat16(), torch.randn(1, 256).bfloat16(), device="h100", optimizer=optimizer)
    assert found.params + found.grads + found.optimizer == 18 * 256 * 256


@pytest.mark.parametrize("cls", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("options", [{}, {"num_layers": 2, "bidirectional": True}])
def test_recurrent_layers(cls, options):
    model, x = cls(32, 64, **options), (torch.randn(100, 16, 32),)
    found, real = memory(model, *x, optimizer=None), oracle.real_memory(model, x)
    assert found.saved == pytest.approx(real.saved, rel=0.01)
    assert found.peak == pytest.approx(real.peak, rel=0.03)


@pytest.mark.parametrize("cls", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("options", [{}, {"num_layers": 2, "bidirectional": True, "batch_first": True}])
def test_what_recurrent_layers_save_and_return_under_autocast(cls, options):
    if cls is nn.LSTM and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        pytest.skip("oneDNN has no bf16 LSTM for this CPU")
    model, x = cls(32, 64, **options), torch.randn(100, 100, 32)
    report = fxcost.analyze(model, x, device="cpu", optimizer=None, autocast=torch.bfloat16)
    real = oracle.real_memory(model, (x,), autocast=torch.bfloat16)
    assert report.memory.saved == pytest.approx(real.saved, rel=0.01)
    with torch.autocast("cpu"):
        dtype = model(x)[0].dtype
    assert report.graph_module.graph.output_node().all_input_nodes[0].meta["val"].dtype == dtype


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_what_an_lstm_saves_in_dtypes_that_onednn_may_not_take(dtype):
    model, x = nn.LSTM(32, 64, dtype=dtype), torch.randn(100, 16, 32, dtype=dtype)
    assert memory(model, x, optimizer=None).saved == pytest.approx(oracle.real_memory(model, (x,)).saved, rel=0.01)


def test_the_profile_explains_the_peak():
    report = fxcost.analyze(*zoo.build("resnet", batch=32), device="cpu", optimizer=None)
    profile = report.memory_profile
    assert (
        max(sum(point.bytes) for point in profile.points)
        == sum(profile.points[profile.peak].bytes)
        == report.memory.peak
    )
    assert sum(op.memory.saved for op in report.ops) == report.memory.saved
    assert profile.largest[0].bytes == 512 * 512 * 9 * 4
    assert report.ops[0].memory.output == 32 * 64 * 32 * 32 * 4


@pytest.mark.parametrize("name", ["resnet", "llama"])
def test_the_largest_batch_is_the_last_that_fits(name):
    def analyse(batch):
        return fxcost.analyze(*zoo.build(name, batch), device="h100")

    limit = analyse(37).memory.peak
    found = analyse(2).max_batch(limit)
    assert analyse(found).memory.peak <= limit < analyse(found + 1).memory.peak
    assert analyse(2).max_batch(1000) == 0


def test_llamas_saved_bytes_grow_linearly_on_an_h100():
    model = zoo.build("llama")[0].to("meta", torch.bfloat16)

    def saved(length):
        ids = torch.empty(1, length, dtype=torch.long, device="meta")
        return fxcost.analyze(model, ids, {"labels": ids}, device="h100").memory.saved

    assert saved(8192) - saved(4096) == 2 * (saved(4096) - saved(2048))


class UnfusedLayer(nn.Module):
    def __init__(self, h, heads):
        super().__init__()
        self.first, self.second, self.heads = nn.LayerNorm(h), nn.LayerNorm(h), heads
        self.qkv, self.out, self.up, self.down = (
            nn.Linear(h, 3 * h),
            nn.Linear(h, h),
            nn.Linear(h, 4 * h),
            nn.Linear(4 * h, h),
        )

    def forward(self, x):
        q, k, v = self.qkv(self.first(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        scores = F.dropout((q @ k.mT).softmax(-1))
        x = x + F.dropout(self.out((scores @ v).transpose(1, 2).flatten(2)))
        return x + F.dropout(self.down(F.gelu(self.up(self.second(x)))))


def test_an_unfused_gpt_layer_agrees_with_korthikanti():
    s, b, h, a = 2048, 4, 1024, 16
    with fxcost.MetaTensorMode():
        layer, x = UnfusedLayer(h, a).bfloat16(), torch.empty(b, s, h, dtype=torch.bfloat16, requires_grad=True)
    statistics = 2 * 2 * 4 * s * b  # the paper leaves out each layer norm's fp32 mean and deviation
    assert memory(layer, x, device="h100").saved == s * b * h * (34 + 5 * a * s // h) + statistics


@pytest.mark.parametrize(
    ("device", "dtype", "width", "masked", "kernel"),
    [
        ("h100", torch.bfloat16, 64, True, "cudnn"),
        ("a100-80gb", torch.bfloat16, 64, False, "flash"),
        ("a100-80gb", torch.bfloat16, 60, False, "flash"),
        ("a100-80gb", torch.bfloat16, 64, True, "efficient"),
        ("a100-80gb", torch.bfloat16, 512, False, "efficient"),
        ("h100", torch.float32, 64, False, "efficient"),
        ("t4", torch.float16, 64, False, "efficient"),
        ("t4", torch.bfloat16, 64, False, None),
        ("h100", torch.float64, 64, False, None),
    ],
)
def test_the_target_picks_the_attention_kernel(device, dtype, width, masked, kernel):
    q = torch.empty(1, 8, 1024, width, dtype=dtype, device="meta", requires_grad=True)
    mask = torch.empty(1024, 1024, dtype=torch.bool, device="meta") if masked else None
    report = fxcost.analyze(F.scaled_dot_product_attention, (q, q, q, mask), device=device)
    calls = report.graph_module.meta["fxcost"].by_pass["ShapeProp"].steps[0].effect.calls
    assert re.findall(r"product_([a-z]+)_attention", " ".join(str(call.op) for call in calls)) == [kernel] * bool(
        kernel
    )
    quadratic = 8 * 1024 * 1024 * 4
    assert report.memory.saved > quadratic if kernel is None else report.memory.saved < quadratic


def test_cuda_saves_a_bool_mask_and_fuses_rms_norm():
    x = torch.randn(64, 256, requires_grad=True)
    assert [memory(nn.Dropout(), x, device=device).saved for device in ("cpu", "h100")] == [4 * 64 * 256, 64 * 256]
    assert memory(nn.RMSNorm(256), x, device="h100").saved == 4 * 64 * 256 + 4 * 64


def test_cuda_autocast_widens_what_the_cpus_does_not():
    def dtypes(device):
        report = fxcost.analyze(
            nn.Sequential(linear(), nn.Softmax(-1)), torch.randn(4, 256), device=device, autocast="bf16"
        )
        return [op.shape for op in report.ops]

    assert (dtypes("cpu"), dtypes("h100")) == (["bf16[4,256]"] * 2, ["bf16[4,256]", "f32[4,256]"])


def test_the_allocator_rounds_and_the_context_is_apart():
    found = memory(nn.Linear(1, 1, bias=False), torch.ones(1), device="h100", backward=False)
    assert (found.params, found.peak) == (4, 3 * 512)
    assert found.overhead > 2**28


@pytest.mark.parametrize(
    ("macro", "ours"),
    [
        ("LOWER_PRECISION_FP", autocast_lists.AUTOCAST_LOWER),
        ("FP32", autocast_lists.AUTOCAST_FP32),
        ("FP32_SET_OPT_DTYPE", autocast_lists.AUTOCAST_FP32_RESULT),
        ("PROMOTE", autocast_lists.AUTOCAST_WIDEST),
    ],
)
def test_the_autocast_lists_are_those_of_the_installed_torch(macro, ours):
    header = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text().replace("\\\n", "")
    listed = set(re.findall(r" _\((\w+)", re.search(rf"#define AT_FORALL_{macro}\(_\)(.*)", header)[1]))
    assert listed == ours & cuda_autocast_names()


@pytest.mark.gpu
@pytest.mark.parametrize("name", zoo.MODELS)
@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
def test_the_peak_on_a_real_gpu(name, autocast):
    model, args, kwargs = zoo.build(name, batch=512, dropout=0.1)
    report = fxcost.analyze(model, args, kwargs, autocast=autocast)
    model.cuda()
    args, kwargs = [x.cuda() for x in args], {key: x.cuda() for key, x in kwargs.items()}
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):  # the first step makes the optimizer's state and the libraries' workspaces
        model.zero_grad()
        ours = oracle.Storages()
        ours.add(
            t
            for t in (
                *model.parameters(),
                *model.buffers(),
                *oracle.tensors_in((args, kwargs, list(optimizer.state.values()))),
            )
            if t.is_cuda
        )
        workspaces = torch.cuda.memory_allocated() - sum(-(-size // 512) * 512 for size, _ in ours.alive.values())
        torch.cuda.reset_peak_memory_stats()
        with torch.autocast("cuda", autocast, enabled=autocast is not None):
            output = model(*args, **kwargs)
        oracle.run_backward(output)
        del output
        optimizer.step()
    assert report.memory.peak == pytest.approx(torch.cuda.max_memory_allocated() - workspaces, rel=0.03)


def test_a_gpu_adds_gradients_in_place():
    """Each slice's gradient is as large as the whole. Liger's loop over experts peaks at two of them, not three."""
    x = torch.empty(8, 2**20, device="meta", requires_grad=True)
    report = fxcost.analyze(lambda x: sum(x[row].sum() for row in range(8)), x, device="h100", optimizer=None)
    assert report.memory.peak / x.nbytes == pytest.approx(1 + 2, rel=0.01)


def test_8_bit_adam_keeps_a_byte_for_each_moment_of_a_large_parameter():
    model, x = torch.nn.Linear(256, 512), torch.randn(2, 256)
    report = fxcost.analyze(model, x, device="h100", optimizer="AdamW8bit")
    assert report.memory.optimizer == 2 * (256 * 512 + 4 * 512) + 2 * 4 * 512
    assert report.step_time < fxcost.analyze(model, x, device="h100", optimizer="adamw").step_time
