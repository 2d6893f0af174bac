"""Finds a checkpoint's files, and downloads no more of them than are needed."""

import json
from pathlib import Path

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError
from tokenizers import Tokenizer


def fetch(name: str, revision: str | None, *, weights: bool) -> Path:
    """Returns a folder: `name` itself if it is one, or else one in the Hub client's cache."""
    if Path(name).is_dir():
        return Path(name)
    if name.startswith(("/", ".")):
        raise FileNotFoundError(f"{name} is not a folder")
    folder = Path(hf_hub_download(name, "config.json", revision=revision)).parent

    def get(file: str) -> bool:
        """The folder is named after its commit, so all files are of one version."""
        try:
            hf_hub_download(name, file, revision=folder.name)
        except LocalEntryNotFoundError:  # The Hub is out of reach, so the file may well exist.
            raise
        except EntryNotFoundError:
            return False
        return True

    get("tokenizer.json")
    if not weights:
        return folder
    get("generation_config.json")
    # The index, if there is one, leaves out the other copies of the weights that some names hold.
    files = {"model.safetensors"}
    if get(index := "model.safetensors.index.json"):
        files = set(json.loads((folder / index).read_bytes()).get("weight_map", {}).values())
    for file in sorted(files):
        if not get(file):
            raise FileNotFoundError(f"{name} has no {file}; Rondo reads only safetensors weights")
    return folder


def load_tokenizer(folder: Path) -> Tokenizer:
    path = folder / "tokenizer.json"
    if not path.exists():
        raise FileNotFoundError(f"{folder} has no tokenizer.json")
    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # The library raises nothing narrower.
        raise ValueError(f"{path}: {error}") from None
    # A session has no limit on its length.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer
