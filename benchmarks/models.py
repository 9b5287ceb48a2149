"""The models of the sweeps: one from each timm family, all of torchvision's, and small transformers."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch

Example = tuple[torch.nn.Module, tuple[Any, ...], dict[str, Any]]

TRANSFORMERS = {
    "CausalLM": """llama mistral qwen2 qwen3 gemma gemma2 gemma3_text phi phi3 gpt2 gpt_neox gptj gpt_bigcode opt
        bloom falcon olmo2 stablelm starcoder2 cohere granite mixtral qwen2_moe qwen3_moe olmoe gpt_oss
        mamba mamba2 falcon_mamba""",
    "MaskedLM": "bert roberta distilbert albert electra deberta-v2 mpnet modernbert",
    "Seq2SeqLM": "t5 mt5 bart pegasus marian",
    "ImageClassification": "vit deit beit swin convnext dinov2 resnet segformer",
    "SpeechSeq2Seq": "whisper",
    "CTC": "wav2vec2 hubert",
}
_SMALL = {
    "hidden_size d_model n_embd dim embedding_size word_embed_proj_dim": 64,
    "intermediate_size d_ff ffn_dim hidden_dim encoder_ffn_dim decoder_ffn_dim moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 128,
    "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_decoder_layers": 2,
    "num_attention_heads n_head n_heads encoder_attention_heads decoder_attention_heads": 4,
    "num_experts num_local_experts": 4,
    "num_key_value_heads num_experts_per_tok": 2,
    "head_dim d_kv rotary_dim state_size chunk_size": 16,
    "vocab_size decoder_vocab_size": 512,
    "max_source_positions": 32,
    "pad_token_id decoder_start_token_id": 0,
    "bos_token_id eos_token_id cls_token_id sep_token_id n_groups": 1,
    "layerdrop mask_time_prob": 0.0,  # these change the graph from one step to the next
}


def transformer(head: str, kind: str) -> Example:
    import transformers

    transformers.logging.set_verbosity_error()
    cls = transformers.CONFIG_MAPPING[kind]
    accepted = inspect.signature(cls).parameters
    small = {key: size for keys, size in _SMALL.items() for key in keys.split() if key in accepted}
    if head == "ImageClassification" and "depths" in accepted:
        small = {}  # hierarchical models are small as they are
    elif "num_heads" in accepted:
        small["num_heads"] = 8 if "expand" in accepted else 4
    config = cls(**small)
    config.use_cache, config.architectures = False, config.architectures or []
    if head == "Seq2SeqLM":
        config.decoder_start_token_id = 0
    model = getattr(transformers, f"AutoModelFor{head}").from_config(config).train()
    ids = torch.randint(3, 500, (2, 48))
    if head == "ImageClassification":
        return model, (), {"pixel_values": torch.randn(2, 3, 224, 224), "labels": torch.tensor([0, 1])}
    if head == "SpeechSeq2Seq":
        return model, (), {"input_features": torch.randn(2, config.num_mel_bins, 64), "labels": ids}
    if head == "CTC":
        return model, (), {"input_values": torch.randn(2, 8000), "labels": ids[:, :8].clone()}
    return model, (), {"input_ids": ids, "labels": ids.clone()}


def timm_families() -> Iterator[str]:
    """Of each module's models, the one whose name most suggests a small one."""
    import timm

    hints = (
        "test",
        "atto",
        "femto",
        "pico",
        "nano",
        "xxs",
        "tiny",
        "_ti",
        "xs",
        "small",
        "128",
        "18",
        "050",
        "_s",
        "_0",
        "b0",
    )
    for family in timm.list_modules():
        if names := timm.list_models(module=family):
            yield min(names, key=lambda name: next((at for at, hint in enumerate(hints) if hint in name), len(hints)))


def timm_model(name: str) -> Example:
    """At the first size that the model takes, small ones first, to keep the real runs short."""
    import timm

    config = timm.models.get_pretrained_cfg(name)
    for size in (64, 112, 128):
        with contextlib.suppress(Exception), torch.no_grad():
            model = timm.create_model(name, **({"img_size": size} if config.fixed_input_size else {})).train()
            x = torch.randn(2, config.input_size[0], size, size)
            model(x)
            return model, (x,), {}
    model = timm.create_model(name).train()
    return model, (torch.randn(2, *model.pretrained_cfg["input_size"]),), {}


def torchvision_model(name: str) -> Example:
    import torchvision

    builder = torchvision.models.get_model_builder(name)
    segments = "weights_backbone" in inspect.signature(builder).parameters
    options = (
        {"weights_backbone": None}
        if segments
        else {"init_weights": False}
        if "inception" in name or "google" in name
        else {}
    )
    model = builder(
        **options, **({"image_size": 112 if "14" in name else 64} if name.startswith("vit") else {})
    ).train()
    # A small size keeps the real runs short.
    size = 299 if "inception" in name else getattr(model, "image_size", 224 if "maxvit" in name else 64)
    return model, (torch.randn(2, 3, size, size),), {}


def catalogue(sources: list[str]) -> dict[str, Callable[[], Example]]:
    found: dict[str, Callable[[], Example]] = {}
    if "transformers" in sources:
        for head, kinds in TRANSFORMERS.items():
            found |= {f"transformers/{kind}": lambda h=head, k=kind: transformer(h, k) for kind in kinds.split()}
    if "timm" in sources:
        found |= {f"timm/{name}": lambda n=name: timm_model(n) for name in timm_families()}
    if "torchvision" in sources:
        from torchvision import models

        names = models.list_models(models) + models.list_models(models.segmentation)
        found |= {f"torchvision/{name}": lambda n=name: torchvision_model(n) for name in names}
    return found
