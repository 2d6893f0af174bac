"""Chat templates that were written without tools in mind, such as SmolLM2's."""

# Jinja drops the newline after a tag, and the template then starts a line as it did before.
_SKIP_BARE_CALLS = "{% set messages = messages | rejectattr('content', 'none') | list %}\n"


def shows_tools(template: str) -> bool:
    """Whether the model learns from its prompt which tools a request offers."""
    return "tools" in template


def adapt_to_calls(template: str) -> str:
    """Makes a template skip earlier calls of tools, if it has no way to write them.

    A grammar can still force a call. When the client sends that turn back, SMG gives it a null
    content, on which such a template fails, or which it writes as `none`.
    """
    return template if "tool_calls" in template else _SKIP_BARE_CALLS + template
