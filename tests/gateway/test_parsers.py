"""Reasoning and calls of tools in published models' formats, with models that are scripted."""

import json

import pytest
from scripted import EXPECTED, FUNCTION, SCHEMA, THOUGHT, TOOLS, chat, serve_scripted

# The pieces are tokens. They cut through tags and values, as a real tokenizer's do.
CALLS = {
    "xml": [
        "\n<function=wea",
        "ther>\n<parameter=city>\nPa",
        "ris\n</param",
        "eter>\n</function>\n",
    ],
    "json": ['\n{"name": "wea', 'ther", "arguments": {"city": "Pa', 'ris"}}\n'],
}
EXAMPLES = {
    "xml": "<tool_call><function=f></function></tool_call>",
    "json": "<tool_call>{}</tool_call>",
}
TEMPLATE = """\
{%- if tools %}<|start|>system {{ tools | tojson }} Call them as EXAMPLE<|end|>{% endif %}
{%- if reasoning_effort is defined %}{{ reasoning_effort }}{% endif %}
{%- for m in messages %}<|start|>{{ m.role }} {{ m.content }}<|end|>{% endfor %}
{{- '<|start|>assistant\\n<think>\\n' }}
{%- if enable_thinking is defined and enable_thinking is false %}
{{- '</think>\\n\\n' }}
{%- endif %}"""
NAMED = {"type": "function", "name": "weather"}


@pytest.fixture(scope="module", params=CALLS)
def served(request, tmp_path_factory):
    """It thinks if the prompt ends within its reasoning, and then calls the tool."""
    pieces = [THOUGHT, "</think>", "\n\n", "<tool_call>", *CALLS[request.param], "</tool_call>"]
    template = TEMPLATE.replace("EXAMPLE", EXAMPLES[request.param])
    with serve_scripted(tmp_path_factory.mktemp("scripted") / "model", template, pieces) as served:
        yield served


@pytest.mark.parametrize(
    "choice",
    ["auto", "required", {"type": "function", "function": {"name": "weather"}}],
    ids=["auto", "required", "named"],
)
@pytest.mark.parametrize("thinks", [True, False])
@pytest.mark.parametrize("stream", [True, False])
def test_chat_has_one_call_after_reasoning_or_without_it(served, stream, thinks, choice):
    reasoning, text, calls = chat(served, stream, thinks, tools=TOOLS, tool_choice=choice)
    assert (reasoning, text, calls) == (THOUGHT if thinks else "", "", EXPECTED)


@pytest.mark.parametrize("thinks", [True, False])
@pytest.mark.parametrize("stream", [True, False])
def test_a_schema_holds_for_the_text_and_not_the_reasoning(served, stream, thinks):
    format = {"type": "json_schema", "json_schema": {"name": "it", "schema": SCHEMA}}
    reasoning, text, _ = chat(served, stream, thinks, response_format=format)
    assert (reasoning, json.loads(text)) == (THOUGHT if thinks else "", {"city": "Paris"})


@pytest.mark.parametrize("thinks", [True, False])
@pytest.mark.parametrize("stream", [True, False])
def test_messages_has_one_call(served, stream, thinks):
    options = {
        "model": "model",
        "messages": [{"role": "user", "content": "Hi"}],
        "max_tokens": 2000,
    }
    options["tools"] = [{"name": "weather", "input_schema": SCHEMA}]
    options["thinking"] = (
        {"type": "enabled", "budget_tokens": 1024} if thinks else {"type": "disabled"}
    )
    if stream:
        with served.anthropic.messages.stream(**options) as events:
            message = events.get_final_message()
    else:
        message = served.anthropic.messages.create(**options)
    thoughts = [block.thinking.strip() for block in message.content if block.type == "thinking"]
    calls = [(block.name, block.input) for block in message.content if block.type == "tool_use"]
    assert (thoughts, calls, message.stop_reason) == ([THOUGHT] * thinks, EXPECTED, "tool_use")


@pytest.mark.parametrize("stream", [True, False])
def test_responses_has_one_call(served, stream):
    options = {"model": "model", "input": "Hi", "tools": [{"type": "function", **FUNCTION}]}
    response = served.openai.responses.create(**options, stream=stream)
    output = list(response)[-1].response.output if stream else response.output
    calls = [
        (item.name, json.loads(item.arguments)) for item in output if item.type == "function_call"
    ]
    assert (calls, output[0].type) == (EXPECTED, "reasoning")


def test_an_effort_reaches_the_template_and_none_turns_reasoning_off(served):
    def ask(effort):
        return served.openai.responses.create(
            model="model", input="Hi", reasoning={"effort": effort}, temperature=0
        )

    def count(effort):
        return served.anthropic.messages.count_tokens(
            model="model",
            messages=[{"role": "user", "content": "Hi"}],
            output_config={"effort": effort},
        ).input_tokens

    low, high, none = map(ask, ["low", "high", "none"])
    # The template writes the word, and each letter is a token.
    assert high.usage.input_tokens - low.usage.input_tokens == count("high") - count("low") == 1
    thought = [any(item.type == "reasoning" for item in each.output) for each in (low, none)]
    assert thought == [True, False]


def strict_calls(served, api, choice):
    """The arguments of a call whose schema allows only Rome. The model would say Paris."""
    schema = SCHEMA | {"properties": {"city": {"enum": ["Rome"]}}}
    function = {"name": "weather", "parameters": schema, "strict": True}
    options = {"tool_choice": choice}
    if api == "chat":
        options["tools"] = [{"type": "function", "function": function}]
        return [arguments for _, arguments in chat(served, True, True, **options)[2]]
    options |= {"model": "model", "extra_body": {"temperature": 0}}
    if api == "responses":
        options["tools"] = [{"type": "function", **function}]
        output = served.openai.responses.create(**options, input="Hi", max_output_tokens=100).output
        return [json.loads(item.arguments) for item in output if item.type == "function_call"]
    options["tools"] = [{"name": "weather", "input_schema": schema, "strict": True}]
    options["messages"] = [{"role": "user", "content": "Hi"}]
    content = served.anthropic.messages.create(**options, max_tokens=100).content
    return [block.input for block in content if block.type == "tool_use"]


@pytest.mark.parametrize(
    ("api", "choice"),
    [
        ("chat", "required"),
        ("chat", {"type": "function", "function": {"name": "weather"}}),
        ("responses", "required"),
        ("responses", NAMED),
        ("responses", {"type": "allowed_tools", "mode": "required", "tools": [NAMED]}),
        ("messages", {"type": "any"}),
        ("messages", {"type": "tool", "name": "weather"}),
    ],
)
def test_a_forced_call_of_a_strict_tool_fits_its_schema(served, api, choice):
    assert strict_calls(served, api, choice) == [{"city": "Rome"}]
