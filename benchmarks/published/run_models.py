"""The models of the published runs on several GPUs. Each function builds one on no device, with a batch for it."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import fxcost
from benchmarks.published import language_models
from fxcost.models.presets import preset

_GPT_VOCABULARY = 50_257


class Example(NamedTuple):
    model: nn.Module
    kwargs: dict[str, Any]
    options: Mapping[str, Any] = MappingProxyType({})  # of `plan` and `analyze`, that give it a loss


class _MegatronLayer(nn.Module):
    """Megatron's layer of 2021, which forms the attention matrix. Its tensors have the sequence first.

    Ops that move the same bytes stand for its fused kernels. One scales, masks and takes the softmax, with a single
    kernel in backward, as `log_softmax` has. Another adds a branch's bias while it drops out, so that bias is left out.
    """

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.drop = heads, nn.Dropout(0.1)
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width, bias=False)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width, bias=False)
        )

    def forward(self, x: Tensor) -> Tensor:
        return checkpoint(self.run, x, use_reentrant=True)

    def run(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (self.heads, -1)).permute(1, 2, 0, 3).chunk(3, -1)
        attended = self.drop((q @ k.mT).log_softmax(-1)) @ v
        x = x + self.drop(self.out(attended.permute(2, 0, 1, 3).flatten(2)))
        return x + self.drop(self.mlp(x))


class _MegatronGpt(nn.Module):
    def __init__(self, width: int, heads: int, layers: int, degree: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(-(-_GPT_VOCABULARY // (128 * degree)) * 128 * degree, width)  # Megatron pads it
        self.layers = nn.Sequential(*(_MegatronLayer(width, heads) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)

    def forward(self, ids: Tensor) -> Tensor:
        ids = ids.T.contiguous()
        logits = nn.functional.linear(self.norm(self.layers(self.embed(ids))), self.embed.weight)
        return nn.functional.cross_entropy(logits.flatten(0, 1).float(), ids.flatten())


class _Recomputed(nn.Module):
    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, x: Tensor) -> Tensor:
        return checkpoint(self.inner, x, use_reentrant=True)


def megatron_gpt(width: int, heads: int, layers: int, degree: int, length: int, batch: int) -> Example:
    with fxcost.MetaTensorMode():
        return Example(_MegatronGpt(width, heads, layers, degree).half(), {"ids": _ids(batch, length)})


def mpt(width: int, heads: int, layers: int, recomputes: bool, length: int, batch: int) -> Example:
    with fxcost.MetaTensorMode():
        return Example(language_models.Mpt(width, heads, layers, recomputes).bfloat16(), {"ids": _ids(batch, length)})


def trainer(name: str, method: str, batch: int) -> Example:
    return Example(*language_models.trainer_workload(name, method, batch))


def untied_gpt(width: int, heads: int, layers: int, vocabulary: int, length: int, batch: int) -> Example:
    sizes = {"n_embd": width, "n_head": heads, "n_layer": layers, "vocab_size": vocabulary, "n_positions": length}
    plain = {"tie_word_embeddings": False, "bos_token_id": 0, "eos_token_id": 0, "activation_function": "gelu"}
    model = _causal_lm(model_type="gpt2", **sizes, **plain)
    return Example(model, _tokens(batch, length))


def llama(
    name: str, changes: tuple[tuple[str, int], ...], checkpointing: str, lora: int, length: int, batch: int
) -> Example:
    """`checkpointing` is "none", "full" or "selective". torchtitan's selective policy keeps every second product."""
    model = _causal_lm(**preset(name) | dict(changes))
    for experts in (each for each in model.modules() if hasattr(each, "_apply_gate")):
        experts._apply_gate = nn.functional.glu  # which moves the bytes of the runs' fused SwiGLU
    if checkpointing == "full":
        model.gradient_checkpointing_enable({"use_reentrant": False})
    for layer in model.model.layers if checkpointing == "selective" else ():
        for path in (
            "input_layernorm",
            "self_attn.k_proj",
            "self_attn.o_proj",
            "post_attention_layernorm",
            "mlp.up_proj",
        ):
            layer.set_submodule(path, _Recomputed(layer.get_submodule(path)))
    if lora:
        import peft

        with fxcost.MetaTensorMode():
            config = peft.LoraConfig(r=lora, target_modules="all-linear")
            model = peft.get_peft_model(model, config).bfloat16().train()
    return Example(model, _tokens(batch, length))


def titan_llama(name: str, checkpointing: str, length: int, batch: int) -> Example:
    """As torchtitan ran it. On an H100, the torch of that time took its flash kernel, and not cuDNN's."""
    example = llama(name, (), checkpointing, 0, length, batch)
    for layer in example.model.model.layers:
        layer.self_attn.forward = sdpa_kernel(SDPBackend.FLASH_ATTENTION)(layer.self_attn.forward)
    return example


def experts_per_token(name: str) -> int:
    import transformers

    return transformers.AutoConfig.for_model(**preset(name)).num_experts_per_tok


def _causal_lm(**fields: Any) -> nn.Module:
    import transformers

    config = transformers.AutoConfig.for_model(**fields, use_cache=False)
    with fxcost.MetaTensorMode():
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()


def _tokens(batch: int, length: int) -> dict[str, Tensor]:
    return dict.fromkeys(("input_ids", "labels"), torch.zeros(batch, length, dtype=torch.int64))


def _ids(batch: int, length: int) -> Tensor:
    return torch.empty(batch, length, dtype=torch.int64)
