"""Adapts a chat template, so that no part of a request is left out of its prompt unnoticed."""

import re
from contextlib import suppress

from rondo._serve.middleware import CONTINUATION_MARKER
from rondo._tracker import new_id
from rondo.text._template import ChatTemplate, Message

# A prelude goes before a template, and writes nothing itself. Jinja drops the newline after its
# last tag, so the template starts a line as it did before.

# The prelude of every template. SMG gives a message's content as a text, or as a list of parts.
_CHECK_CHAIN = """\
{% set marker_contents = ['MARKER', [{'type': 'text', 'text': 'MARKER'}]] %}
{% set first_turn = messages | rejectattr('role', 'eq', 'system') | first %}
{% if first_turn and first_turn.content in marker_contents %}
    {% set refusal = raise_exception(
        'previous_response_id leads back through more than 100 responses, or to one that is no '
        'longer stored: send all of the items of the conversation as input') %}
{% endif %}
{% set messages = messages | rejectattr('content', 'in', marker_contents) | list %}
""".replace("MARKER", CONTINUATION_MARKER)

# Each of these writes the functions in `calls` as a model does. SMG has parsed their arguments.
_AS_JSON = "{{ calls | tojson }}"
_IN_TAGS = r"""
    {%- for call in calls %}
        {{- '<tool_call>\n' + call | tojson + '\n</tool_call>' + ('' if loop.last else '\n') }}
    {%- endfor %}"""
_AS_PYTHON = """<|tool_call_start|>[
    {%- for call in calls %}
        {{- call.name }}(
        {%- for name, value in call.arguments | items %}
            {{- name }}={{ value | tojson if value is string else value }}
            {{- '' if loop.last else ', ' }}
        {%- endfor %}){{ '' if loop.last else ', ' }}
    {%- endfor %}]<|tool_call_end|>"""
_CALLS_BY_PARSER = {"qwen2.5": _IN_TAGS, "qwen3": _IN_TAGS, "lfm2.5": _AS_PYTHON}

# The prelude of a template that reads only a message's role and content.
_CALLS_AS_CONTENT = """\
{% set adapted = namespace(messages=[]) %}
{% for message in messages %}
    {% if message.tool_calls %}
        {% set calls = message.tool_calls | map(attribute='function') | list %}
        {% set said = message.content or '' %}
        {% set said = said if said is string else said | map(attribute='text') | join %}
        {% set written %}CALLS{% endset %}
        {% set message = dict(message, content=said + written) %}
    {% elif message.role == 'tool' %}
        {% set message = dict(message, role='RESULT_ROLE') %}
    {% endif %}
    {% set adapted.messages = (adapted.messages + [message]) | list %}
{% endfor %}
{% set messages = adapted.messages | rejectattr('content', 'none') | list %}
"""


def shows_tools(template: ChatTemplate | None) -> bool:
    """Whether the model learns from its prompt which tools a request offers."""
    return template is not None and "tools" in template.source


def adapt(template: ChatTemplate, parser: str) -> str:
    """The source to give SMG."""
    source = _rename_reasoning(_obey_thinking_switch(template.source))
    return _CHECK_CHAIN + _prelude_for_calls(template, parser) + source


def _prelude_for_calls(template: ChatTemplate, parser: str) -> str:
    """Templates such as LFM2's and Falcon-H1's expect an earlier call in the message's content.

    A client sends it back in `tool_calls`, so it is written into the content as the model wrote it.
    """
    if "tool_calls" in template.source:
        return ""
    prelude = _CALLS_AS_CONTENT.replace("CALLS", _CALLS_BY_PARSER.get(parser, _AS_JSON))
    return prelude.replace("RESULT_ROLE", "tool" if _shows_results(template) else "user")


def _shows_results(template: ChatTemplate) -> bool:
    """Some templates, such as Nemotron-H's, leave out a message of the role `tool`, or fail."""
    result = new_id()
    turns = [Message("user", "Hello"), Message("assistant", "Wait."), Message("tool", result)]
    with suppress(ValueError):
        return result in template.render(turns)
    return False


def _obey_thinking_switch(source: str) -> str:
    """Nemotron Nano 2's template has an `enable_thinking` of its own, and ignores the request's.

    SMG finds the name and assumes that reasoning is off when a request says so. A forced call would
    then be written inside the open `<think>`, and come back as reasoning.
    """
    return re.sub(
        r"(namespace\(enable_thinking ?= ?)true\b", r"\1enable_thinking is not false", source
    )


def _rename_reasoning(source: str) -> str:
    """SMG gives earlier reasoning only as `reasoning_content`. LFM2.5 reads `thinking`."""
    if "reasoning_content" in source:
        return source
    return re.sub(r"\bmessage\.thinking\b", "message.reasoning_content", source)
