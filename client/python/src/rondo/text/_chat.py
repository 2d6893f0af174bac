"""The usual way to start a conversation."""

import os
from collections.abc import Mapping

from rondo import Client
from rondo._credentials import FilePath
from rondo.text._checkpoint import check_tokenizer, fetch, load_template, load_tokenizer
from rondo.text._conversation import Conversation, Transcript
from rondo.text._history import History
from rondo.text._prompter import Prompter


class Chat(Conversation):
    """A conversation in a new session. `with` closes it.

    Args:
        checkpoint: A folder, or a name on the Hugging Face Hub. Only its tokenizer and chat
            template are read or downloaded.
        model: Needed if the server has several.
        system: The system prompt. By default, whatever the template supplies.
        raw: Applies no template: the model continues the text, and each turn starts a new line.
        revision: A branch, tag or commit on the Hub.
        template_variables: For the template, such as `{"enable_thinking": False}`.
    """

    def __init__(
        self,
        client: Client,
        checkpoint: FilePath,
        *,
        model: str | None = None,
        system: str | None = None,
        raw: bool = False,
        revision: str | None = None,
        template_variables: Mapping[str, object] | None = None,
    ) -> None:
        folder = fetch(os.fspath(checkpoint), revision, weights=False)
        tokenizer = load_tokenizer(folder)
        template = None if raw else load_template(folder, template_variables or {})
        if system is not None and not template:
            raise ValueError("a system prompt needs a checkpoint with a chat template, and not raw")
        info = client.info().model(model)
        check_tokenizer(folder, tokenizer, info)
        prompter = Prompter(tokenizer, template, info)
        super().__init__(History(client, client.open(info)), prompter, Transcript.opening(system))
