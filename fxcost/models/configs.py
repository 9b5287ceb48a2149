"""Finding a model's config, as a file, in a folder or on the Hub, and having transformers read it."""

import contextlib
import difflib
import inspect
import json
import re
import tempfile
import warnings
from pathlib import Path
from typing import Any

from fxcost.errors import FormatError, FxcostWarning, UsageError, unknown_name
from fxcost.models.extras import require
from fxcost.models.presets import preset
from fxcost.records.files import read_text
from fxcost.records.hub_names import HubName, explained
from fxcost.records.limits import MAX_NODES

# An adapter comes first, as in `from_pretrained`. Of a diffusers pipeline, the denoiser is the part that trains.
CONFIG_FILES = ("adapter_config.json", "config.json", "transformer/config.json", "unet/config.json")
_COUNTS = re.compile(r"(num|n)_\w*(layers?|heads?|experts)|\w*coder_layers|depth|(hidden|intermediate|vocab)_size")
_DIVISORS = re.compile(r"(num|n)_(attention_|key_value_)?heads?|\w*coder_attention_heads|hidden_size|n_embd|d_model")
_DEPTHS = re.compile(r"(num|n)_\w*layers?|\w*coder_layers|depth")
_MOST_LAYERS = MAX_NODES // 50  # a transformer's layer makes about fifty calls
_OF_ANY_MODEL = ("model_type", "quantization_config", "auto_map")


def is_local(name: str) -> bool:
    path = Path(name).expanduser()
    return preset(name) is not None or path.is_file() or any((path / file).is_file() for file in CONFIG_FILES)


def find(name: str) -> Path:
    path = Path(name).expanduser()
    if path.is_dir():
        return next((path / file for file in CONFIG_FILES if (path / file).is_file()), path / "config.json")
    if path.name == "model_index.json" and path.is_file():
        return find(str(path.parent))
    return path if path.exists() or name.lower().endswith(".json") else _download(name)


def _download(name: str) -> Path:
    """The file that `find` would take from the repository as a folder."""
    hub, named = require("huggingface_hub", f"The model {name}"), HubName.parsed(name)
    if named is None:
        raise UsageError(f"There is no file or folder {name}. Check the path.")
    found: dict[str, Path] = {}
    errors: list[Exception] = []
    for file in sorted(CONFIG_FILES, key=lambda each: each != "config.json"):
        if found and file != CONFIG_FILES[0]:
            break
        is_offline = any(isinstance(each, hub.errors.LocalEntryNotFoundError) for each in errors)
        options = {"subfolder": named.folder, "revision": named.revision, "local_files_only": is_offline}
        try:
            found[file] = Path(hub.hf_hub_download(named.repository, file, **options))
        except hub.errors.EntryNotFoundError as error:
            errors.append(error)
        except (OSError, ValueError) as error:
            if not found:
                raise _unavailable(name, error) from error
    if not found:
        raise _unavailable(name, errors[0]) from errors[0]
    return next(found[file] for file in CONFIG_FILES if file in found)


def _unavailable(name: str, error: Exception) -> UsageError:
    remedy = "Check the name and the connection, or give a config.json."
    return UsageError(f"Cannot get the config of {name} {explained(error, remedy)}")


def fields_in(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{path} is not JSON ({error}). Give a transformers config.json.") from error
    return {key.strip(): value for key, value in fields.items()} if isinstance(fields, dict) else {}


def with_own_code(name: str) -> Any:
    auto = require("transformers", f"The model {name}").AutoConfig
    named = (None if is_local(name) else HubName.parsed(name)) or HubName(name)
    try:
        place = {"revision": named.revision, "subfolder": named.folder or ""}
        return auto.from_pretrained(named.repository, trust_remote_code=True, **place)
    except (OSError, ValueError) as error:
        raise _unavailable(name, error) from error


def read(path: Path, warn: bool = True) -> Any:
    """The case of the keys is mended first. `warn` is of keys that the model lacks, which may be typing errors."""
    transformers, fields = require("transformers", f"The model {path}"), fields_in(path)
    kinds = [value for key, value in fields.items() if key.lower() == "model_type"]
    if not kinds:
        raise FormatError(f"{path} has no model_type. Give the config of a transformers, diffusers or peft model.")
    kind = str(kinds[0]).strip().lower()
    if kind not in transformers.CONFIG_MAPPING:
        remedy = "Upgrade transformers, or pass --trust-remote-code if the model brings its own code."
        raise unknown_name("model_type", kinds[0], transformers.CONFIG_MAPPING.keys(), remedy)
    cls = transformers.CONFIG_MAPPING[kind]
    defaults: dict[str, object] = {}
    with contextlib.suppress(Exception):  # a config made of others has no defaults
        defaults = vars(cls())
    settings = (*defaults, *inspect.signature(cls).parameters, *cls.attribute_map, *_OF_ANY_MODEL)
    known = {key.lower(): key for key in settings}
    fields = {known.get(key.lower(), key.lower()): value for key, value in fields.items()}
    _check_buildable(fields, defaults, str(path))
    for key in fields.keys() & {"dtype", "torch_dtype"}:
        fields[key] = fields[key] and str(fields[key]).lower()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(fields | {"model_type": kind}))
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    config.name_or_path = ""
    for key in fields if warn else ():
        if key.lower() not in known and key in vars(config) and not (key.startswith("_") or _is_read(cls, key)):
            nearest = "".join(f" Did you mean {each}?" for each in difflib.get_close_matches(key, known, 1, 0.8))
            warnings.warn(f"{path}: {kind} has no setting {key!r}.{nearest}", FxcostWarning, stacklevel=2)
    return config


def _is_read(config_class: type, key: str) -> bool:
    """Whether the model's code asks for a key that its config does not declare, as many do for `head_dim`."""
    files = Path(inspect.getfile(config_class)).parent.glob("modeling_*.py")
    return any(f'config, "{key}"' in file.read_text(encoding="utf-8") for file in files)


def _check_buildable(fields: dict[str, Any], defaults: dict[str, object], name: str) -> None:
    """Before transformers reads them: it divides by some sizes, and builds as many layers as it is told to."""
    for key, value in fields.items():
        if isinstance(value, dict) and key.endswith(("_config", "coder")):
            _check_buildable(value, {}, f"{name} ({key})")
        elif type(value) is int and value == 0 and _DIVISORS.fullmatch(key) and defaults.get(key) != 0:
            raise UsageError(f"{name} has {key} = 0. Give a number above zero.")
        elif type(value) is int and value > _MOST_LAYERS and _DEPTHS.fullmatch(key):
            raise UsageError(f"{name} has {key} = {value:,}, and at most {_MOST_LAYERS:,} can be traced. Give fewer.")


def text_part(config: Any) -> Any:
    """The config of the language model, which is the decoder where there are two."""
    try:
        return config.get_text_config()
    except ValueError:
        return config.get_text_config(decoder=True)


def check_sizes(config: Any, name: str) -> None:
    """transformers builds these models without complaint: a negative number of layers gives none."""
    for key, value in vars(config).items():
        if key in config.sub_configs and hasattr(value, "sub_configs"):
            check_sizes(value, f"{name} ({key})")
        elif type(value) is int and value < 0 and _COUNTS.fullmatch(key) and value != _default(config, key):
            raise UsageError(f"{name} has {key} = {value}. Give a number above zero.")
    heads, groups = (vars(config).get(key) for key in ("num_attention_heads", "num_key_value_heads"))
    if type(heads) is int and type(groups) is int and groups and heads % groups:
        raise UsageError(
            f"{name} has {heads} attention heads, which {groups} key-value heads cannot share. "
            "Give a num_key_value_heads that divides num_attention_heads."
        )


def _default(config: object, key: str) -> object:
    return getattr(inspect.signature(type(config)).parameters.get(key), "default", None)
