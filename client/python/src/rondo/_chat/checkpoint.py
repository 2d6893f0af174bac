"""Finds a checkpoint's files, downloads only those needed, and reads those about text."""

import glob
import json
from pathlib import Path
from typing import Any

import huggingface_hub as hub  # It loads lazily, which spares a local folder half a second.
from tokenizers import Tokenizer

from rondo import ModelInfo
from rondo._chat.template import ChatTemplate
from rondo._chat.terminal import tell
from rondo._chat.text import special_ids

_INDEX = "model.safetensors.index.json"
_SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
)


def fetch(name: str, revision: str | None, *, weights: bool) -> Path:
    """Returns a folder: `name` itself if it is one, or else one in the Hub client's cache."""
    if Path(name).is_dir():
        return Path(name)
    if name.startswith(("/", ".")):
        raise FileNotFoundError(f"{name} is not a folder")
    patterns = [*_SMALL_FILES, _INDEX] if weights else [*_SMALL_FILES]
    folder = Path(hub.snapshot_download(name, revision=revision, allow_patterns=patterns))
    if not weights:
        return folder
    # The index, if there is one, leaves out the other copies of the weights that some names hold.
    files = set(_read_json(folder / _INDEX).get("weight_map", {}).values()) or {"model.safetensors"}
    # The folder is named after its commit, so all files are of one version.
    hub.snapshot_download(name, revision=folder.name, allow_patterns=list(map(glob.escape, files)))
    for file in sorted(files):
        if not (folder / file).exists():
            raise FileNotFoundError(f"{name} has no {file}; Rondo reads only safetensors weights")
    return folder


def load_tokenizer(folder: Path) -> Tokenizer:
    path = folder / "tokenizer.json"
    if not path.exists():
        raise FileNotFoundError(f"{folder} has no tokenizer.json")
    try:
        tokenizer = Tokenizer.from_str(path.read_text("utf-8-sig"))
    except Exception as error:  # The library raises nothing narrower.
        raise ValueError(f"{path}: {error}") from None
    # Only the model limits a session's length.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def load_template(folder: Path) -> ChatTemplate | None:
    """Looks in each place where a version of transformers has saved one."""
    settings = _read_json(folder / "special_tokens_map.json")
    settings |= _read_json(folder / "tokenizer_config.json")
    if (path := folder / "chat_template.jinja").exists():
        try:
            source: Any = path.read_text("utf-8-sig")
        except UnicodeError as error:
            raise ValueError(f"{path}: {error}") from None
    else:
        source = (_read_json(folder / "chat_template.json") | settings).get("chat_template")
    if isinstance(source, list):
        source = next((named["template"] for named in source if named["name"] == "default"), None)
    if not source:
        return None
    special_tokens = {
        name: token["content"] if isinstance(token, dict) else token
        for name, token in settings.items()
        if name.endswith("_token") and isinstance(token, str | dict)
    }
    return ChatTemplate(source, special_tokens)


def check_tokenizer(folder: Path, tokenizer: Tokenizer, model: ModelInfo) -> None:
    """Refuses another model's tokenizer, as far as sizes and end-of-text tokens show it."""
    if model.kind != "language_model":
        raise ValueError(f"model {model.name!r} is not a language model")
    misfit = f"the tokenizer in {folder} does not fit model {model.name!r}"
    if mismatch := _size_mismatch(folder, tokenizer, model):
        raise ValueError(f"{misfit}: {mismatch}")
    if mismatch := _stop_mismatch(tokenizer, model):
        if _stated_stop_ids(folder).isdisjoint(model.stop_token_ids):
            raise ValueError(f"{misfit}: {mismatch}")
        # The folder may be the model's own, with a config that kept its class's default.
        tell(f"warning: either its config is wrong, or {misfit}: {mismatch}")


def _size_mismatch(folder: Path, tokenizer: Tokenizer, model: ModelInfo) -> str | None:
    size = model.vocabulary_size
    stated = _read_config(folder).get("vocab_size", size)
    if stated != size:
        return f"its config.json has a vocabulary of {stated} tokens, and the model has {size}"
    # A model's vocabulary is often padded, and may lack tokens that were added after training.
    padding = max(size // 10, 256)
    count = tokenizer.get_vocab_size()
    if count < size - padding or tokenizer.get_vocab_size(with_added_tokens=False) > size:
        return f"it has {count} tokens, and the model has {size}"
    return None


def _stop_mismatch(tokenizer: Tokenizer, model: ModelInfo) -> str | None:
    stops = list(model.stop_token_ids)
    if (
        not stops
        or not special_ids(tokenizer)
        or tokenizer.get_added_tokens_decoder().keys() & stops
    ):
        return None
    texts = [tokenizer.decode([stop]) for stop in stops]
    if any(text.isspace() for text in texts):  # Some models end a text with an empty line.
        return None
    return f"the model's eos_token_id is {stops}, which to the tokenizer is the plain text {texts}"


def _stated_stop_ids(folder: Path) -> set[int]:
    configs = (_read_config(folder), _read_json(folder / "generation_config.json"))
    stated = (config.get("eos_token_id") for config in configs)
    return {
        id for ids in stated for id in (ids if isinstance(ids, list) else [ids]) if id is not None
    }


def _read_config(folder: Path) -> dict[str, Any]:
    """Of a multimodal model, that of its text part."""
    config = _read_json(folder / "config.json")
    return config | (config.get("text_config") or {})


def _read_json(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    if not path.exists():
        return {}
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} does not hold a JSON object")
    return content
