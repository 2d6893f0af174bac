"""Finds a checkpoint's files, downloads only those needed, and reads those about text."""

import json
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import huggingface_hub as hub  # It loads lazily, which spares a local folder half a second.
from tokenizers import Tokenizer
from tqdm.auto import tqdm

from rondo import ModelInfo
from rondo._server import check_architecture
from rondo.text._codec import special_ids
from rondo.text._template import ChatTemplate

_INDEX = "model.safetensors.index.json"
_SMALL_FILES = [
    _INDEX,
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
]
_FORMAT = (
    "Rondo reads a checkpoint as transformers saves it, with safetensors weights, and not GGUF"
)


class _NoBar(tqdm):  # type: ignore[type-arg]  # It takes no type argument at run time.
    """`snapshot_download` leaves its bars open, and they come back amid later output."""

    def __init__(self, *args: Any, **options: Any) -> None:  # noqa: ANN401
        super().__init__(*args, **options | {"disable": True})


def fetch(
    name: str,
    revision: str | None,
    *,
    weights: bool,
    check: Callable[[Path], None] = lambda _: None,
) -> Path:
    """Returns a folder: `name` itself if it is one, or else one in the Hub client's cache.

    `check` is given the folder before any weights are downloaded, and may raise.
    """
    if Path(name).is_file() or (name.startswith(("/", ".")) and not Path(name).is_dir()):
        raise FileNotFoundError(f"{name} is not a folder. {_FORMAT}")
    is_local = Path(name).is_dir()
    folder = Path(name) if is_local else _download_small_files(name, revision)
    if weights and not (folder / "config.json").exists():
        raise FileNotFoundError(f"{name} has no config.json. {_FORMAT}")
    check(folder)
    if weights and not is_local:
        _download_weights(name, folder)
    return folder


def _download_small_files(name: str, revision: str | None) -> Path:
    try:
        folder = hub.snapshot_download(
            name, revision=revision, allow_patterns=_SMALL_FILES, tqdm_class=_NoBar
        )
    except (OSError, ValueError) as error:
        complaint = f"{name} is not a folder, and cannot be downloaded from the Hugging Face Hub"
        raise FileNotFoundError(f"{complaint}:\n{error}") from None
    return Path(folder)


def _download_weights(name: str, folder: Path) -> None:
    """On this thread: `snapshot_download` has others, which Ctrl-C does not stop."""
    # The index, if there is one, leaves out the other copies of the weights that some names hold.
    files = set(_read_json(folder / _INDEX).get("weight_map", {}).values()) or {"model.safetensors"}
    for file in sorted(files):
        try:  # The folder is named after its commit, so all files are of one version.
            hub.hf_hub_download(name, file, revision=folder.name)
        except hub.errors.RemoteEntryNotFoundError:
            raise FileNotFoundError(f"{name} has no {file}. {_FORMAT}") from None


def check_checkpoint(server_program: str | None, folder: Path) -> None:
    """Raises for what would fail after the weights' download. A running server needs no program."""
    if server_program is not None:
        check_architecture(server_program, folder)
    load_tokenizer(folder)


def load_tokenizer(folder: Path) -> Tokenizer:
    path = folder / "tokenizer.json"
    if not path.exists():
        raise FileNotFoundError(f"{folder} has no tokenizer.json. {_FORMAT}")
    try:
        tokenizer = Tokenizer.from_str(path.read_text("utf-8-sig"))
    except Exception as error:  # The library raises nothing narrower.
        raise ValueError(f"{path}: {error}") from None
    # Only the model limits a session's length.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def load_template(folder: Path, variables: Mapping[str, object]) -> ChatTemplate | None:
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
    return ChatTemplate(source, special_tokens, variables)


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
        warnings.warn(f"either its config is wrong, or {misfit}: {mismatch}", stacklevel=1)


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
