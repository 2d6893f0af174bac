"""Text in and text out, with a language model's session. It needs the package's `chat` extra."""

from rondo.text._chat import Chat
from rondo.text._conversation import Mark
from rondo.text._template import Message

__all__ = ["Chat", "Mark", "Message"]
