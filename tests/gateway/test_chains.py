"""With `previous_response_id`, the model gets the whole conversation or the request is refused."""

import json

import openai
import pytest
from scripted import serve_scripted
from serving import fetch

BROKEN = "previous_response_id leads back through more than 100 responses, or to one that is no"
# SMG gives the second of these each message's content as a list of parts.
CONTENTS = [
    "{{ m.content or '' }}",
    "{% if m.content is string %}{{ m.content }}"
    "{% elif m.content %}{% for part in m.content %}{{ part.text }}{% endfor %}{% endif %}",
]
INPUTS = [
    'say \\", "input": [{"',  # It only looks like a field.
    [{"role": "user", "content": "b"}],
    [{"role": "developer", "content": "b"}, {"role": "user", "content": "c"}],
    [{"role": "system", "content": "b"}, {"role": "user", "content": "c"}],
    [{"type": "function_call_output", "call_id": "a", "output": "b"}],
]


@pytest.fixture(scope="module", params=CONTENTS, ids=["text", "parts"])
def served(request, tmp_path_factory):
    """The reply is always `1`, and the prompt has a token for each byte."""
    turn = "<{{ m.role[0] }}>" + request.param
    template = "{% for m in messages %}" + turn + "{% endfor %}{{ '\\n' }}"
    with serve_scripted(tmp_path_factory.mktemp("chains"), template, ["1"]) as served:
        yield served


def respond(served, input, previous=None, **options):
    options |= {"model": served.model, "previous_response_id": previous and previous.id}
    return served.openai.responses.create(input=input, temperature=0, **options)


def as_items(input):
    return [{"role": "user", "content": input}] if isinstance(input, str) else input


@pytest.mark.parametrize("input", INPUTS)
def test_a_chain_has_the_prompt_of_its_items_sent_whole(served, input):
    first = respond(served, "a")
    third = respond(served, "d", respond(served, input, first))
    reply = {"role": "assistant", "content": first.output_text}
    items = [*as_items("a"), reply, *as_items(input), reply, *as_items("d")]
    assert third.usage.input_tokens == respond(served, items).usage.input_tokens


@pytest.mark.parametrize("input", INPUTS)
@pytest.mark.parametrize("instructions", [None, "Be brief."])
def test_a_chain_that_has_lost_its_start_is_refused(served, input, instructions):
    first = respond(served, "a")
    second = respond(served, input, first)
    served.openai.responses.delete(first.id)
    with pytest.raises(openai.BadRequestError, match=BROKEN):
        respond(served, "d", second, instructions=instructions)
    with pytest.raises(openai.BadRequestError, match=BROKEN):
        list(respond(served, "d", second, instructions=instructions, stream=True))


def test_a_chain_is_whole_for_100_responses_and_then_refused(served):
    last = None
    for earlier in range(101):
        last = respond(served, "a", last)
        assert last.usage.input_tokens == earlier * len("<u>a<a>1") + len("<u>a\n")
    with pytest.raises(openai.BadRequestError, match=BROKEN):
        respond(served, "a", last)


@pytest.mark.parametrize("input", ["b", [{"role": "user", "content": "b"}]])
@pytest.mark.parametrize("layout", [{"indent": 2}, {"sort_keys": True}])
def test_a_continuation_is_recognised_in_any_layout(served, input, layout):
    first = respond(served, "a")
    body = {"model": served.model, "previous_response_id": first.id, "max_output_tokens": 1}
    text = json.dumps(body | {"input": input}, **layout)
    second = json.loads(fetch(f"{served.url}/v1/responses", text.encode())[1])
    assert second["usage"]["input_tokens"] == len("<u>a<a>1<u>b\n")
    served.openai.responses.delete(first.id)
    text = json.dumps(body | {"input": input, "previous_response_id": second["id"]}, **layout)
    status, refusal = fetch(f"{served.url}/v1/responses", text.encode())
    assert status == 400
    assert BROKEN in refusal


@pytest.mark.parametrize("input", [[], "", None])
def test_a_continuation_still_needs_an_input(served, input):
    with pytest.raises(openai.BadRequestError, match=r"(?i)input|empty"):
        respond(served, input, respond(served, "a"))
