import pytest
import timm
import torch
import torchvision
from torch import nn

import fxcost
from fxcost.capture.meta_mode import buffer_data
from tests import zoo

TORCHVISION = """alexnet convnext_base densenet121 mobilenet_v2 mobilenet_v3_small mnasnet0_5 resnet18 regnet_x_16gf
    resnext50_32x4d shufflenet_v2_x0_5 squeezenet1_0 vgg11 vit_b_16 wide_resnet50_2 googlenet inception_v3 swin_s"""
TIMM = """beit_base_patch16_224 cait_xxs24_224 coat_tiny convit_tiny deit3_small_patch16_224 dm_nfnet_f0
    efficientformer_l1 gmixer_12_224 gmlp_ti16_224 hrnet_w18_small mixer_s16_224 tnt_s_patch16_224"""


@pytest.mark.filterwarnings("error::fxcost.errors.FxcostWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("name", TORCHVISION.split() + TIMM.split())
def test_models_built_without_memory_are_counted_on_real_inputs(name):
    with fxcost.MetaTensorMode():
        model = torchvision.models.get_model(name) if name in TORCHVISION.split() else timm.create_model(name)
    assert all(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))
    size = 299 if name == "inception_v3" else 224
    forward, backward = fxcost.flop_count(model, torch.randn(2, 3, size, size))
    assert 0 < forward < backward < 3 * forward


def test_resnet50_has_the_published_macs(capsys):
    with fxcost.MetaTensorMode():
        model = torchvision.models.resnet50()
        report = fxcost.analyze(model, torch.randn(1, 3, 224, 224))
        fxcost.flop_count(model, torch.randn(1, 3, 224, 224), verbose=True)
    assert (report.forward.macs, report.params) == (4_089_184_256, 25_557_032)
    assert "layer4" in capsys.readouterr().out


def test_a_constructor_can_read_values():
    def read():
        table = torch.zeros(3, 3)
        table[1:, 0] = torch.tensor([2.0, 5.0])
        table.T[0].mul_(2)
        rates = [rate.item() for rate in torch.linspace(0, 1, 3)]
        picked = table[table > 0]
        return rates, table.tolist(), picked.tolist(), int(torch.arange(4).unique().sum()), table.numpy().sum()

    with fxcost.MetaTensorMode():
        found = read()
    assert found == read()


def test_a_random_value_reads_the_same_twice_and_leaves_the_generator_alone():
    state = torch.get_rng_state()
    with fxcost.MetaTensorMode():
        order = torch.randperm(20)
        assert sorted(order.tolist()) == list(range(20))
        assert [order[index].item() for index in range(20)] == (order + 0).tolist()
    assert torch.equal(state, torch.get_rng_state())


def test_a_terabyte_on_an_absent_device():
    with fxcost.MetaTensorMode():
        layer = nn.Linear(2**19, 2**19, device="cuda").cuda().to("cpu", torch.bfloat16)
    assert layer.weight.is_meta and layer.weight.dtype == torch.bfloat16
    assert not torch.ones(1).is_meta


def test_buffers_that_follow_from_constants_can_be_recovered():
    real = zoo.build("llama")[0].to(torch.bfloat16)
    with fxcost.MetaTensorMode():
        meta = type(real)(real.config)
    found = buffer_data(meta.to(torch.bfloat16).model.rotary_emb, "inv_freq")
    torch.testing.assert_close(found, real.model.rotary_emb.inv_freq)


def test_reading_a_foreign_meta_tensor_is_an_error():
    foreign = torch.ones(2, device="meta")
    with fxcost.MetaTensorMode(), pytest.raises(fxcost.FxcostError, match="not filled under MetaTensorMode"):
        (foreign + 1).tolist()


def test_a_mask_that_takes_only_its_shape_from_meta_weights_can_be_read():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding = torch.nn.Embedding(8, 4, device="meta")

        def forward(self, ids):
            rows = self.embedding(ids)
            return rows[(ids == 7)[..., None].expand_as(rows)]

    report = fxcost.analyze(Model(), torch.tensor([[7, 1, 7, 7]]), device="cpu")
    assert [op.shape for op in report.ops if op.op == "getitem"][-1] == "f32[12]"
