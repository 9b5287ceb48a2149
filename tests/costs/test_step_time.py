"""A step's time where the host, the device and the links work side by side."""

import dataclasses

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed import _functional_collectives as collectives
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing._internal.distributed.fake_pg import FakeStore

import fxcost
from fxcost.costs.time.op_time import op_time
from fxcost.hardware.catalogue import resolve_device
from fxcost.hardware.collectives import collective_time
from fxcost.hardware.device import factors_of
from fxcost.ir.specs import OpCall, TensorSpec
from fxcost.passes import EstimateTime
from fxcost.torch_compat.process_groups import group_ranks

H100, A100 = resolve_device("h100"), resolve_device("a100")
LAUNCH = factors_of(H100)["launch"]


def tensor(*shape, dtype=torch.bfloat16, grad=False):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=grad)


def cost(function, *args, device=H100, **options):
    options = {"backward": any(arg.requires_grad for arg in args), "optimizer": None} | options
    return fxcost.analyze(function, args, device=device, measurements=None, **options)


def with_factors(device, **factors):
    return dataclasses.replace(device, factors=dict(device.factors) | factors)


def tiny_ops(x, count):
    for _ in range(count):
        x = x + 1
    return x


def test_the_host_bounds_a_step_of_tiny_ops():
    report = cost(lambda x: tiny_ops(x, 100), tensor(4))
    assert report.step_time == pytest.approx(100 * LAUNCH)
    assert {op.bound for op in report.ops} == {"launch"}
    assert "host-bound" in report.time_error.basis


def test_launches_cost_nothing_among_large_ops():
    def mixed(a, x):
        return a @ a, tiny_ops(x, 100)

    args = tensor(16384, 16384), tensor(4)
    report = cost(mixed, *args)
    assert report.step_time == cost(mixed, *args, device=with_factors(H100, launch=0, library=0)).step_time
    assert sum(node.meta["time"].forward for node in report.graph_module.graph.nodes) == pytest.approx(report.step_time)


def test_the_host_gets_no_further_ahead_than_the_queue_allows():
    report = cost(lambda a, x: (a @ a, tiny_ops(x, 3000)), tensor(32768, 32768), tensor(4))
    assert 1900 * LAUNCH < sum(op.forward.time for op in report.ops[1:]) < 2400 * LAUNCH


def test_reading_a_value_ends_the_hosts_lead():
    def after(read):
        report = cost(lambda a, x: (a @ a, read(x), tiny_ops(x, 100)), tensor(16384, 16384), torch.ones(4))
        return report.step_time

    waited = after(torch.nonzero) - after(torch.neg)
    assert waited == pytest.approx(100 * (LAUNCH - factors_of(H100)["latency"]), rel=0.05)


def test_an_h100_trains_below_the_speed_of_a_burst():
    a = tensor(8192, 8192)
    burst, training = (2 * 8192**3 / cost(torch.mm, x, a).forward.time for x in (a, tensor(8192, 8192, grad=True)))
    assert burst > 750e12
    assert 600e12 < training < 700e12


def test_a_power_limit_slows_arithmetic_and_not_memory():
    a, limited = tensor(8192, 8192), resolve_device("h100:power_limit=51.2%")  # the cube of 0.8
    assert cost(torch.mm, a, a).step_time / cost(torch.mm, a, a, device=limited).step_time == pytest.approx(0.8, 0.01)
    assert cost(torch.add, a, a).step_time == cost(torch.add, a, a, device=limited).step_time


def test_flash_attention_2_cannot_fill_an_h100():
    def share_of_peak(kernel, device):
        def attend(q):
            with sdpa_kernel(kernel):
                return F.scaled_dot_product_attention(q, q, q)

        q = tensor(1, 16, 16384, 128)
        return 4 * q.numel() * 16384 / cost(attend, q, device=device).step_time / device.peak_flops("bf16")

    flash, cudnn = SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION
    assert share_of_peak(flash, H100) == pytest.approx(0.35, abs=0.03)  # as the paper on FlashAttention 3 has it
    assert share_of_peak(cudnn, H100) > 0.5
    assert share_of_peak(flash, A100) == pytest.approx(share_of_peak(cudnn, A100), rel=0.01)


def passes(report, nbytes, direction="forward"):
    return getattr(report, direction).time * A100.bandwidth / nbytes


def test_a_softmax_reads_a_long_row_three_times():
    short, long = (passes(cost(lambda x: x.softmax(-1), tensor(2**30 // row, row)), 2**31) for row in (512, 2**17))
    assert long / short == pytest.approx(4 / 2, rel=0.1)


def test_softmax_backward_multiplies_first_and_log_softmax_does_not():
    x = tensor(2**20, 512, grad=True)
    plain, log = (cost(lambda x, f=f: f(x, -1), x).backward.time for f in (F.softmax, F.log_softmax))
    assert plain / log == pytest.approx(6 / 3, rel=0.1)


def test_broadcast_and_mixed_operands_are_slower_for_their_bytes():
    x, row = tensor(16384, 4096), tensor(4096)
    vectorised = cost(lambda x: x * 2, x, device=A100).step_time
    assert cost(torch.mul, x, row, device=A100).step_time > 1.8 * vectorised
    assert cost(torch.Tensor.float, x, device=A100).step_time > 1.3 * 1.5 * vectorised


def test_a_norms_backward_takes_a_pass_for_its_weight():
    x, weight = tensor(4096, 16384, grad=True), tensor(16384)
    frozen, trained = (
        cost(lambda x, w: F.layer_norm(x, (16384,), w), x, each).ops[0].traffic
        for each in (weight, weight.detach().requires_grad_())
    )
    assert (frozen / x.nbytes, trained / x.nbytes) == pytest.approx((3 + 5, 3 + 7), rel=0.01)


def test_an_embeddings_backward_fills_the_whole_table():
    table = tensor(2**18, 4096, grad=True)
    report = cost(F.embedding, tensor(8, dtype=torch.int64), table, device=A100)
    assert 1 < passes(report, table.nbytes, "backward") < 1.4


@pytest.mark.parametrize("take", [lambda x, at: x[at], lambda x, at: x.index_select(0, at)])
def test_whole_aligned_rows_are_gathered_at_the_speed_of_a_copy(take):
    at = tensor(2**16, dtype=torch.int64)
    aligned, odd = (passes(cost(take, tensor(2**16, row), at, device=A100), 2**17 * row) for row in (4096, 4095))
    assert 2 < aligned < 2.5 and odd > 2 * aligned


@pytest.fixture
def world():
    dist.init_process_group("fake", rank=0, world_size=16, store=FakeStore())
    yield dist.group.WORLD
    dist.destroy_process_group()


def test_a_groups_ranks_are_found_by_its_name_or_its_box(world):
    group = dist.new_group([0, 8])
    assert group_ranks(group.group_name) == group_ranks(group.boxed()) == (0, 8)
    assert group_ranks("absent") is None


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("ranks", [(0, 1), (0, 8), tuple(range(16))])
def test_collectives_are_priced_by_their_whole_buffer_and_their_ranks(world, ranks):
    group, x = dist.new_group(ranks), tensor(16384, 4096, grad=True)
    cases = [
        (lambda x: collectives.all_reduce(x, "sum", group), "all-reduce", "all-reduce", 1),
        (lambda x: collectives.all_gather_tensor_autograd(x, 0, group), "all-gather", "reduce-scatter", len(ranks)),
        (lambda x: collectives.reduce_scatter_tensor_autograd(x, "sum", 0, group), "reduce-scatter", "all-gather", 1),
        (lambda x: collectives.all_to_all_single_autograd(x, None, None, group), "all-to-all", "all-to-all", 1),
    ]
    for function, forward, backward, shares in cases:
        report = cost(function, x)
        assert report.forward.time == pytest.approx(collective_time(forward, shares * x.nbytes, H100, ranks))
        assert report.backward.time == pytest.approx(collective_time(backward, shares * x.nbytes, H100, ranks))
        assert (report.unknown_ops, report.forward.flops) == ({}, 0)
        assert "link" in {op.bound for op in report.ops}


@pytest.mark.filterwarnings("ignore:The model draws")
def test_a_blocking_collective_hides_behind_nothing(world):
    def blocking(x, a):
        dist.all_reduce(y := x * 2)
        return y, a @ a

    x, a = tensor(8192, 8192), tensor(16384, 16384)
    summing = next(op for op in cost(blocking, x, a).ops if op.bound == "link")
    assert summing.forward.time == pytest.approx(collective_time("all-reduce", x.nbytes, H100, range(16)))


def test_only_what_other_work_does_not_hide_is_exposed(world):
    x, a = tensor(32768, 8192), tensor(8192, 8192)
    summing = collective_time("all-reduce", x.nbytes, H100, range(16))

    def times(starts, products):
        def step(x, a):
            sums = [collectives.all_reduce(x, "sum", world) for _ in range(starts)]
            others = [a @ a for _ in range(products)]
            return [collectives.wait_tensor(each) for each in sums], others

        report = cost(step, x, a)
        exposed = sum(op.forward.time for op in report.ops if op.bound == "link")
        return exposed, report.step_time - exposed

    assert times(starts=1, products=4)[0] == 0
    exposed, computing = times(starts=2, products=1)
    assert exposed == pytest.approx(2 * summing - computing)


def test_a_group_that_is_gone_is_an_error():
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        graph_module = cost(lambda x: collectives.all_reduce(x, "sum", dist.group.WORLD), tensor(8)).graph_module
    finally:
        dist.destroy_process_group()
    with pytest.raises(fxcost.FxcostError, match="does not exist in this process"):
        EstimateTime("h100")(graph_module)


def layers(count, width):
    return nn.Sequential(*(nn.Linear(width, width, False, device="meta", dtype=torch.bfloat16) for _ in range(count)))


def plan(model, x, **options):
    return fxcost.plan(model, x, **{"device": H100, "schedule": "1f1b", "measurements": None} | options)


def test_replicas_sum_over_all_their_network_cards():
    model, x = layers(2, 32768), tensor(16, 32768)
    dgx, slow = (
        plan(model, x, ranks=1, data_parallel=16, network=network)._record.ranks[0].reduce_time
        for network in (None, "100Gb/s")
    )
    summed = 2**31 * 4  # so many replicas add up their gradients in fp32
    assert summed * 2 * 15 / 16 / dgx == pytest.approx(440e9, rel=0.15)  # as published for 16 H100s
    assert slow > summed / 12.5e9


@pytest.mark.parametrize(("schedule", "actions"), [("1f1b", 2), ("zb-h1", 3)])
def test_the_runtime_is_charged_for_each_action(schedule, actions):
    free, slow = (
        plan(layers(2, 64), tensor(8, 64), ranks=1, microbatches=8, schedule=schedule, device=device).step_time
        for device in (with_factors(H100, action=0), with_factors(H100, action=1e-3))
    )
    assert slow - free == pytest.approx(8 * actions * 1e-3)


def test_fused_accumulation_spares_writing_a_gradient_and_reading_it_again():
    model, x = layers(2, 16384), tensor(64, 16384)
    options = {"ranks": 1, "microbatches": 4, "optimizer": fxcost.Optimizer(master_weights=True)}
    own, fused = (plan(model, x, device=name, **options).step_time for name in ("a100", "a100:fused_accumulation=true"))
    spared = 3 * 2 * 16384**2 * (2 + 2)  # in each later micro-batch, for each weight
    assert 1 < (own - fused) * A100.bandwidth / spared < 1.5


def test_a_dispatch_share_shortens_only_the_experts_all_to_alls():
    def seconds(axis, rows, device):
        call = OpCall(torch.ops.fxcost.all_to_all.default, (TensorSpec.of(tensor(rows, 4096)), axis, 8, ()), (), ())
        return op_time(call, None, device).communication

    merging = resolve_device("h100:dispatch_share=25%")
    assert seconds("expert", 4096, merging) == seconds("expert", 1024, H100) > 0
    assert seconds("context", 4096, merging) == seconds("context", 4096, H100)


def test_headroom_is_left_free_shown_and_can_be_set():
    model, x = layers(2, 4096), tensor(8, 4096)
    usable = H100.memory - 1.5 * 2**30
    planned = plan(model, x, ranks=2)
    assert planned._record.ranks[0].limit == int(usable / 1.08)
    assert "Headroom" in str(planned)
    assert plan(model, x, ranks=2, headroom="3%")._record.ranks[0].limit == int(usable / 1.03)
    assert "Headroom" not in str(plan(model, x, ranks=2, memory_limit="10GB"))
    tight, loose = (cost(model, x, backward=True, headroom=share).max_batch() for share in (0, 0.25))
    assert loose == pytest.approx(tight / 1.25, rel=0.01)


def test_a_time_carries_the_error_of_its_kind(tmp_path):
    convolution, images = nn.Conv2d(64, 64, 3, device="meta"), tensor(256, 64, 56, 56, dtype=torch.float32)
    fitted, unseen = (cost(convolution, images, device=name) for name in ("rtx4090", "h100"))
    assert "convolutions" in fitted.time_error.basis
    assert 0 < fitted.time_error.median < unseen.time_error.median < unseen.time_error.high
    assert f"{fitted.time_error.median:.0%}" in str(fitted)
    fitted.save(tmp_path / "report.json")
    assert fxcost.load(tmp_path / "report.json").time_error == fitted.time_error
    assert "matmul" in plan(layers(2, 8192), tensor(32768, 8192), ranks=2).time_error.basis
    assert cost(convolution, images, device="cpu").time_error is None
