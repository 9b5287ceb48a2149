"""Models from a transformers config: a preset, a config.json or a name on the Hub. No weights are read."""

import contextlib
import difflib
import inspect
import json
import re
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from fxcost.errors import FormatError, FxcostWarning, UsageError, unknown_name
from fxcost.models.extras import require
from fxcost.records.files import read_text

if TYPE_CHECKING:
    from fxcost.models.loading import Request


def _llama_3(hidden: int, inner: int, layers: int, heads: int) -> dict[str, Any]:
    return {
        "model_type": "llama",
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
        "vocab_size": 128_256,
        "max_position_embeddings": 8192,
        "rope_theta": 500_000.0,
        "dtype": "bfloat16",
    }


# The defaults of the other four config classes are those very models.
PRESETS: dict[str, dict[str, Any]] = {
    "llama-3-8b": _llama_3(4096, 14336, 32, 32),
    "llama-3-70b": _llama_3(8192, 28672, 80, 64),
    "llama-3-405b": _llama_3(16384, 53248, 126, 128),
    "mixtral-8x7b": {"model_type": "mixtral", "dtype": "bfloat16"},
    "gpt2": {"model_type": "gpt2"},
    "bert-base": {"model_type": "bert", "architectures": ["BertForMaskedLM"]},
    "t5-small": {"model_type": "t5", "decoder_start_token_id": 0},
}
_LONGEST_DEFAULT = 8192
_COUNTS = re.compile(r"(num|n)_\w*(layers?|heads?|experts)|\w*coder_layers|depth|(hidden|intermediate|vocab)_size")
_HEADS = ("Seq2SeqLM", "CausalLM", "MaskedLM", "ImageClassification", "SpeechSeq2Seq")
_LANGUAGE_HEADS = ("ForCausalLM", "LMHeadModel", "ForMaskedLM", "ForConditionalGeneration")


def is_local(name: str) -> bool:
    path = Path(name).expanduser()
    return _preset(name) is not None or path.is_file() or (path / "config.json").is_file()


def exists(name: str) -> bool:
    try:
        _from_hub(name, False)
    except UsageError:
        return False
    return True


def load(name: str, request: "Request") -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    transformers = require("transformers", f"The model {name}")
    transformers.logging.set_verbosity_error()
    path = Path(name).expanduser()
    if (preset := _preset(name)) is not None:
        config = transformers.AutoConfig.for_model(**preset)
    elif (path.exists() or name.lower().endswith(".json")) and not request.trust_remote_code:
        config = _from_file(transformers, path / "config.json" if path.is_dir() else path)
    else:
        config = _from_hub(name, request.trust_remote_code)
    _check_sizes(config, name)
    config.use_cache, config.architectures = False, config.architectures or []
    dtype = request.dtype or config.dtype or torch.float32
    named = getattr(transformers, (config.architectures or [""])[0], None)
    builder = named or _auto_class(transformers, config)
    with request.building():
        if named:
            model = builder._from_config(config, dtype=dtype)
        else:
            model = builder.from_config(config, dtype=dtype, trust_remote_code=request.trust_remote_code)
    return model.train(), (), example(model, request)


def example(model: Any, request: "Request") -> dict[str, Any]:
    """A batch for the model's main input, with labels where it is a language model."""
    config, main = model.config, model.main_input_name
    text = config.get_text_config()
    longest = getattr(text, "max_position_embeddings", None) or getattr(text, "max_target_positions", None) or 512

    def tokens() -> torch.Tensor:
        seq = request.seq or (longest if 0 < longest <= _LONGEST_DEFAULT else 4096)
        if seq > longest > 0 and any("position" in name or "wpe" in name for name, _ in model.named_parameters()):
            raise UsageError(f"--seq {seq} is longer than the {longest} positions that this model has. Use fewer.")
        size = (request.batch or 1, seq)
        if not request.real and size[0] * seq > 2**24:
            return torch.empty(size, dtype=torch.long, device="meta")
        ids = torch.randint(text.vocab_size, size, generator=torch.Generator().manual_seed(0))
        if isinstance(end := getattr(text, "eos_token_id", None), int) and 0 < end < text.vocab_size:
            ids[ids == end], ids[:, -1] = 0, end  # a classifier may look for the one end of each sequence
        return ids

    if main == "input_ids":
        if request.shape:
            raise UsageError("This model takes tokens, so --input does not apply. Use --seq.")
        inputs = {main: tokens()}
    else:
        inputs = {
            main: request.samples(request.shape or _sample_shape(getattr(config, "encoder", config), main), model.dtype)
        }
    accepted = inspect.signature(model.forward).parameters
    if type(model).__name__.endswith(_LANGUAGE_HEADS) and "labels" in accepted:
        inputs["labels"] = tokens()
    elif config.is_encoder_decoder and "decoder_input_ids" in accepted:
        inputs["decoder_input_ids"] = tokens()
    return inputs


def _check_sizes(config: Any, name: str) -> None:
    """transformers builds these models without complaint: a negative number of layers gives none."""
    for key, value in vars(config).items():
        if key in config.sub_configs and hasattr(value, "sub_configs"):
            _check_sizes(value, f"{name} ({key})")
        elif type(value) is int and value < 0 and _COUNTS.fullmatch(key) and value != _default(config, key):
            raise UsageError(f"{name} has {key} = {value}. Give a number above zero.")
    heads, groups = (vars(config).get(key) for key in ("num_attention_heads", "num_key_value_heads"))
    if type(heads) is int and type(groups) is int and groups and heads % groups:
        raise UsageError(
            f"{name} has {heads} attention heads, which {groups} key-value heads cannot share. "
            "Give a num_key_value_heads that divides num_attention_heads."
        )


def _default(config: Any, key: str) -> Any:
    return getattr(inspect.signature(type(config)).parameters.get(key), "default", None)


def _sample_shape(config: Any, main: str) -> tuple[int, ...]:
    if main == "pixel_values":
        size = getattr(config, "image_size", 224)
        return (getattr(config, "num_channels", 3), *((size, size) if isinstance(size, int) else size))
    if main == "input_features" and hasattr(config, "num_mel_bins"):
        return (config.num_mel_bins, 2 * config.max_source_positions)
    if main == "input_values":
        return (16_000,)  # a second of speech
    raise UsageError(f"There is no default shape for this model's input, {main}. Give one with --input.")


def _preset(name: str) -> dict[str, Any] | None:
    def plain(text: str) -> str:
        return text.lower().replace("-", "").replace("_", "")

    return next((fields for known, fields in PRESETS.items() if plain(known) == plain(name)), None)


def _auto_class(transformers: Any, config: Any) -> Any:
    for head in _HEADS:
        auto = getattr(transformers, f"AutoModelFor{head}")
        if type(config) in auto._model_mapping or auto.__name__ in getattr(config, "auto_map", ()):
            return auto
    return transformers.AutoModel


def _from_hub(name: str, trust_remote_code: bool) -> Any:
    transformers = require("transformers", f"The model {name}")
    try:
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
    except (OSError, ValueError) as error:
        raise UsageError(
            f"Cannot get the config of {name}: {str(error).splitlines()[0].rstrip('.')}. Check the name and the "
            "connection, give a config.json, or pass --trust-remote-code if the model brings its own code."
        ) from error


def _from_file(transformers: Any, path: Path) -> Any:
    text = read_text(path)
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{path} is not JSON ({error}). Give a transformers config.json.") from error
    kinds = (
        [value for key, value in fields.items() if key.strip().lower() == "model_type"]
        if isinstance(fields, dict)
        else []
    )
    if not kinds:
        raise FormatError(f"{path} has no model_type. Give a transformers config.json.")
    kind = str(kinds[0]).strip().lower()
    if kind not in transformers.CONFIG_MAPPING:
        remedy = "Upgrade transformers, or pass --trust-remote-code if the model brings its own code."
        raise unknown_name("model_type", kinds[0], transformers.CONFIG_MAPPING.keys(), remedy)
    cls = transformers.CONFIG_MAPPING[kind]
    defaults: dict[str, Any] = {}
    with contextlib.suppress(TypeError, ValueError):  # a config made of others has no defaults
        defaults = vars(cls())
    known = {key.lower(): key for key in (*defaults, *inspect.signature(cls).parameters, *cls.attribute_map)}
    fields = {known.get(key.strip().lower(), key.strip().lower()): value for key, value in fields.items()}
    for key in fields.keys() & {"dtype", "torch_dtype"}:
        fields[key] = fields[key] and str(fields[key]).lower()
    config = cls(**fields | {"model_type": kind})
    for key in fields:
        if key.lower() not in known and key in vars(config) and key != "model_type" and not key.startswith("_"):
            nearest = "".join(f" Did you mean {each}?" for each in difflib.get_close_matches(key, known, 1, 0.8))
            warnings.warn(f"{path}: {kind} has no setting {key!r}.{nearest}", FxcostWarning, stacklevel=2)
    return config
