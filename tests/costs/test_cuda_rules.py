"""What a trace for CUDA takes from torch: autocast's dtypes, and the choice of attention kernel."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode

import fxcost
from fxcost.capture.model_tapes import record
from fxcost.ir.signatures import Backend, autocast_state
from fxcost.probing import autocast
from fxcost.torch_compat.autocasting import cuda_autocast_names

# x is bf16, f is fp32, and i holds indices.
CALLS = """
torch.linalg.matrix_sqrth(x);
x@x; 1/x; 2**x; x**2; x.square(); x.norm(dim=-1); F.normalize(x); x.std(-1); x.var(-1); x.mean(-1); x.sum(-1);
F.softmin(x,-1); F.log_softmax(x,-1); torch.special.softmax(x,-1); torch.special.log_softmax(x,-1);
torch.special.expm1(x); torch.special.log1p(x); torch.special.logsumexp(x,-1); torch.special.erfinv(x);
torch.arccos(x); torch.arcsin(x); torch.arctan2(x,f); torch.inner(f,f); torch.outer(f[0],f[0]);
torch.tensordot(f,f,1); torch.tensordot(x,x,1); F.pairwise_distance(x,x); F.cosine_similarity(x,x);
F.interpolate(x[None,None],scale_factor=2); F.interpolate(x[None,None],scale_factor=2,mode='bilinear');
F.interpolate(x[None],scale_factor=2); F.interpolate(x[None,None],scale_factor=2,mode='bicubic');
F.instance_norm(x[None]); F.group_norm(x[None],2); F.layer_norm(x,(8,)); F.rms_norm(x,(8,));
F.rms_norm(x,(8,),f[0]); F.local_response_norm(x[None],2); F.softplus(x); F.mish(x); F.logsigmoid(x);
F.bilinear(f,f,f[None]); F.grid_sample(x[None,None],f.view(1,4,8,2)); F.affine_grid(f[:2,:3][None],(1,1,4,4));
torch.linalg.matrix_power(f,2); torch.matrix_power(f,3); torch.linalg.norm(x); torch.linalg.norm(x,dim=-1);
torch.linalg.cross(x[:,:3],f[:,:3]); torch.cov(f); torch.trapezoid(x); torch.cumulative_trapezoid(x);
x.sum_to_size(1,8); torch.nanmean(x,-1); torch.float_power(x,2); torch.ldexp(x,x); torch.kron(f,f);
torch.cdist(x,x); x.cumsum(-1); torch.logcumsumexp(x,-1); F.cross_entropy(x,i);
F.cross_entropy(x,i,reduction='none'); F.cross_entropy(x,x); F.cross_entropy(x,i,label_smoothing=0.1);
F.prelu(f,f[0,:1]); F.gumbel_softmax(x); F.lp_pool1d(x[None],2,2); torch.addcmul(x,x,f); x.index_put((i,),f);
x.scatter_add(0,i[None],f[:1]); F.scaled_dot_product_attention(f[None,None],f[None,None],f[None,None]);
torch.einsum('ab,bc->ac',f,f); torch.einsum('ab->a',f); f.__rmatmul__(f); torch.lerp(x,x,0.5); F.embedding(i,f);
F.dropout2d(x[None,None],0.1); torch.linalg.vecdot(f,f); torch.dot(x[0],f[0]); torch._addmm_activation(f[0],f,f);
F.conv1d(f[None],f[:,:,None],padding='same'); x.exp2(); x.sqrt(); torch.rsqrt(x); torch.xlogy(x,x); torch.dist(x,x);
F.unfold(x[None,None],2); F.softmax(x,-1)
""".replace(";", " ").split()


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="fake CUDA tensors need a CUDA build")
@pytest.mark.filterwarnings("ignore")
def test_autocast_gives_the_dtypes_of_torchs_own_dispatch():
    def operands(device):
        return tuple(torch.empty(8, 8, dtype=dtype, device=device) for dtype in (torch.bfloat16, torch.float32))

    ours, torchs = {}, {}
    for code in CALLS:
        function = eval(f"lambda x, f, i: {code}", {"torch": torch, "F": F})
        try:
            with FakeTensorMode(), autocast_state("cuda", torch.bfloat16):
                torchs[code] = function(*operands("cuda"), torch.empty(8, dtype=torch.long, device="cuda")).dtype
        except (RuntimeError, AssertionError, AttributeError):  # a few ask the driver, or are newer than this torch
            continue
        given = (*operands("cpu"), torch.zeros(8, dtype=torch.long))
        tape = record(function, given, autocast=torch.bfloat16, backend=Backend("cuda", (9, 0)))
        ours[code] = tape.outputs[0].spec.dtype
    assert len(torchs) > 70
    assert ours == torchs


def test_each_op_that_torch_autocasts_has_a_rule():
    listed = autocast.AUTOCAST_LOWER | autocast.AUTOCAST_FP32 | autocast.AUTOCAST_FP32_RESULT | autocast.AUTOCAST_WIDEST
    apart = {"norm", "binary_cross_entropy", "_cudnn_rnn", "cudnn_convolution", "cudnn_convolution_transpose"}
    assert cuda_autocast_names() - listed <= apart | {"linalg_matrix_sqrth"}  # fp32, as any op not listed


@pytest.mark.parametrize("layer", [torch.nn.LSTM, torch.nn.GRU, torch.nn.RNN])
def test_cudnns_recurrent_layers_autocast_to_fp16(layer):
    tape = record(layer(8, 8), torch.ones(5, 2, 8), autocast=torch.bfloat16, backend=Backend("cuda", (9, 0)))
    assert tape.outputs[0].spec.dtype == torch.float16


def operand(heads, width, dtype=torch.bfloat16):
    return torch.empty(1, heads, 256, width, dtype=dtype, device="meta", requires_grad=True)


@pytest.mark.skipif(torch.__version__ < "2.14", reason="the choices are those of torch 2.14")
@pytest.mark.parametrize(
    ("capability", "dtype", "groups", "widths", "options", "kernel"),
    [
        ((8, 0), torch.bfloat16, 2, (128, 128), {"attn_mask": torch.ones(256, 256, dtype=torch.bool)}, "efficient"),
        ((9, 0), torch.float32, 2, (128, 128), {}, "efficient"),
        ((7, 5), torch.float16, 2, (128, 128), {}, "efficient"),
        ((9, 0), torch.bfloat16, 8, (160, 160), {}, "flash"),
        ((9, 0), torch.bfloat16, 8, (64, 64), {"dropout_p": 0.1}, "flash"),
        ((9, 0), torch.bfloat16, 8, (64, 64), {"dropout_p": 0.125}, "cudnn"),
        ((10, 0), torch.bfloat16, 8, (256, 256), {}, "cudnn"),
        ((10, 0), torch.bfloat16, 8, (192, 128), {}, "cudnn"),
        ((10, 3), torch.bfloat16, 8, (128, 128), {}, "cudnn"),
        ((8, 9), torch.bfloat16, 8, (256, 256), {"dropout_p": 0.1}, "efficient"),
    ],
)
def test_the_attention_kernel_is_torchs_choice(capability, dtype, groups, widths, options, kernel):
    given = operand(8, widths[0], dtype), operand(groups, widths[0], dtype), operand(groups, widths[1], dtype)
    options = options | {"enable_gqa": True}
    tape = record(F.scaled_dot_product_attention, given, options, backend=Backend("cuda", capability))
    ops = " ".join(str(call.op) for call in tape.steps[0].effect.calls)
    assert re.findall(r"product_([a-z]+)_attention", ops) == [kernel]


@pytest.mark.parametrize("grouped", [False, True])
def test_heads_that_cannot_be_shared_are_an_error(grouped):
    given = operand(4, 64), operand(3, 64), operand(3, 64)
    with pytest.raises(fxcost.FxcostError, match="4 query heads"):
        fxcost.analyze(F.scaled_dot_product_attention, given, {"enable_gqa": grouped}, device="h100")


def test_a_complex_mac_is_four_real_ones():
    layer = torch.nn.Linear(16, 8, bias=False, dtype=torch.cfloat)
    report = fxcost.analyze(layer, torch.randn(4, 16, dtype=torch.cfloat), device="h100")
    assert (report.forward.macs, report.forward.flops) == (4 * 4 * 16 * 8, 8 * 4 * 16 * 8)
    assert report.backward.macs == report.forward.macs
