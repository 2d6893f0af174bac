"""Finds a checkpoint's files, and downloads no more of them than are needed."""

import glob
import json
from pathlib import Path

from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

_INDEX = "model.safetensors.index.json"


def fetch(name: str, revision: str | None, *, weights: bool) -> Path:
    """Returns a folder: `name` itself if it is one, or else one in the Hub client's cache."""
    if Path(name).is_dir():
        return Path(name)
    if name.startswith(("/", ".")):
        raise FileNotFoundError(f"{name} is not a folder")
    small = ["config.json", "generation_config.json", "tokenizer.json", _INDEX]
    patterns = small if weights else ["tokenizer.json"]
    folder = Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
    if not weights:
        return folder
    # The index, if there is one, leaves out the other copies of the weights that some names hold.
    files = {"model.safetensors"}
    if (folder / _INDEX).exists():
        files = set(json.loads((folder / _INDEX).read_bytes()).get("weight_map", {}).values())
    # The folder is named after its commit, so all files are of one version.
    snapshot_download(name, revision=folder.name, allow_patterns=list(map(glob.escape, files)))
    for file in sorted(files):
        if not (folder / file).exists():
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
