"""Small chat templates with the habits of published ones, each under a scripted model."""

import json

import openai
import pytest
from scripted import EXPECTED, THOUGHT, TOOLS, chat, serve_scripted

TURNS = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
ARGUMENTS = {"city": 'L\'Aquila "é"', "days": [1, 2], "hourly": True}


def scripted(folder, template, pieces):
    """A template's exception is the only way to read a prompt through the gateway."""
    echo = "{{ raise_exception('PROMPT' + prompt + 'PROMPT') if echo else prompt }}"
    return serve_scripted(folder, f"{{% set prompt %}}{template}{{% endset %}}{echo}", pieces)


def prompt_after_calls(served, content, *arguments):
    functions = [{"name": "weather", "arguments": json.dumps(each)} for each in arguments]
    calls = [{"id": f"c{n}", "type": "function", "function": f} for n, f in enumerate(functions)]
    turns = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": content, "tool_calls": calls},
        *({"role": "tool", "tool_call_id": call["id"], "content": "Sunny"} for call in calls),
    ]
    return prompt_of(served, turns)


def prompt_of(served, turns):
    with pytest.raises(openai.BadRequestError) as refusal:
        served.chat(turns, extra_body={"chat_template_kwargs": {"echo": True}})
    return refusal.value.body["message"].split("PROMPT")[1]


def replies(served, thinks=True, **options):
    """Whole and streamed, which must agree."""
    whole, streamed = (chat(served, stream, thinks, **options) for stream in (False, True))
    assert whole == streamed
    return whole


def test_calls_in_python_are_read_and_written_back_as_for_lfm2(tmp_path):
    template = "{% if tools %}List of tools: {{ tools }}{% endif %}" + TURNS + "{{ '\\n' }}"
    call = ["<|tool_call_start|>", "[wea", 'ther(city="Pa', 'ris")]', "<|tool_call_end|>"]
    with scripted(tmp_path, template, call) as served:
        assert replies(served, tools=TOOLS) == ("", "", EXPECTED)
        assert prompt_after_calls(served, None, {"city": "Paris"}) == (
            f"<user>Hi<assistant>{''.join(call)}<tool>Sunny\n"
        )
        assert prompt_after_calls(served, "Wait.", ARGUMENTS, {}) == (
            '<user>Hi<assistant>Wait.<|tool_call_start|>[weather(city="L\'Aquila \\"é\\"", '
            "days=[1, 2], hourly=True), weather()]<|tool_call_end|><tool>Sunny<tool>Sunny\n"
        )


def test_earlier_reasoning_reaches_a_template_that_calls_it_thinking_as_for_lfm2_5(tmp_path):
    template = """\
{% for message in messages %}<{{ message.role }}>
    {%- if message.thinking is defined %}({{ message.thinking }}){% endif %}{{ message.content }}
{%- endfor %}"""
    ask, reply = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello."}
    with scripted(tmp_path, template, []) as served:
        prompt = prompt_of(served, [ask, reply, ask, reply | {"reasoning_content": "Hm."}, ask])
    assert prompt == "<user>Hi<assistant>Hello.<user>Hi<assistant>(Hm.)Hello.<user>Hi"


def test_calls_in_tags_are_written_back_as_for_falcon_h1_and_into_content_of_parts(tmp_path):
    """SMG gives a list of parts to a template that loops over a message's content."""
    template = """\
{% if tools %}Call with <tool_call></tool_call>.{% endif %}
{% for m in messages %}<{{ m.role }}>
    {%- if m.content is string %}{{ m.content }}
    {%- else %}{% for part in m.content %}{{ part.text }}{% endfor %}{% endif %}
{% endfor %}{{ '\\n' }}"""
    call = [
        "<tool_call>",
        '\n{"arguments": {"city": "Paris"}, "name": "weather"}\n',
        "</tool_call>",
    ]
    with scripted(tmp_path, template, call) as served:
        assert replies(served, tools=TOOLS) == ("", "", EXPECTED)
        first = json.dumps({"name": "weather", "arguments": ARGUMENTS}, ensure_ascii=False)
        assert prompt_after_calls(served, "Wait.", ARGUMENTS, {}) == (
            f"<user>Hi<assistant>Wait.<tool_call>\n{first}\n</tool_call>\n"
            '<tool_call>\n{"name": "weather", "arguments": {}}\n</tool_call>'
            "<tool>Sunny<tool>Sunny\n"
        )


def test_reasoning_is_read_and_a_result_is_shown_as_for_olmo_think(tmp_path):
    """The template has Olmo's tag for calls, but shows neither tools nor results."""
    template = """\
{% for m in messages if m.role in ['user', 'assistant'] %}<{{ m.role }}>{{ m.content }}
    {%- if m.function_calls %}<function_calls>{{ m.function_calls }}</function_calls>{% endif %}
{% endfor %}{{ '<think>\\n' }}"""
    with scripted(tmp_path, template, [THOUGHT, "</think>", "Hello."]) as served:
        assert replies(served) == (THOUGHT, "Hello.", [])
        assert prompt_after_calls(served, None, {}).endswith("</tool_call><user>Sunny<think>\n")


def test_reasoning_can_be_turned_off_as_for_nemotron_nano_2(tmp_path):
    template = """\
{% set ns = namespace(enable_thinking=true) %}
{% for m in messages if '/no_think' in m.content %}{% set ns.enable_thinking = false %}{% endfor %}
{% if tools %}Call with <TOOLCALL></TOOLCALL>.{% endif %}
{{ '<think>\\n' if ns.enable_thinking else '<think></think>' }}"""
    call = ["<TOOLCALL>", '[{"name": "weather", "arguments": {"city": "Paris"}}]', "</TOOLCALL>"]
    with scripted(tmp_path, template, [THOUGHT, "</think>", *call]) as served:
        for choice in ("auto", "required"):
            options = {"tools": TOOLS, "tool_choice": choice}
            assert replies(served, thinks=True, **options) == (THOUGHT, "", EXPECTED)
            assert replies(served, thinks=False, **options) == ("", "", EXPECTED)
        assert served.chat("Hi").choices[0].message.reasoning_content.strip() == THOUGHT


def test_a_call_after_a_python_tag_is_read_as_for_llama_3_1(tmp_path):
    template = "{% if tools %}Environment: ipython{% endif %}" + TURNS + "{{ '\\n' }}"
    call = ["<|python_tag|>", '{"name": "wea', 'ther", "parameters": {"city": "Pa', 'ris"}}']
    with scripted(tmp_path, template, call) as served:
        assert replies(served, tools=TOOLS) == ("", "", EXPECTED)


def test_calls_are_read_as_for_olmo_instruct(tmp_path):
    template = "{% if tools %}Call with <function_calls></function_calls>.{% endif %}{{ '\\n' }}"
    call = ["<function_calls>", 'weather(city="Pa', 'ris")', "</function_calls>"]
    with scripted(tmp_path, template, call) as served:
        assert replies(served, tools=TOOLS) == ("", "", EXPECTED)


@pytest.mark.parametrize(
    "opening",
    [
        "<tool_call><function=f></function></tool_call>{{ tools }}",  # As Qwen3.5's.
        "<tool_call></tool_call>{{ tools }}",  # As Qwen3's.
        "<TOOLCALL></TOOLCALL>{{ tools }}",  # As Nemotron Nano 2's.
    ],
)
def test_a_forced_call_follows_the_reasoning_of_a_model_that_would_answer(tmp_path, opening):
    named = {"type": "function", "function": {"name": "weather"}}
    pieces = [THOUGHT, "</think>", "\n\n", "Sunny."]
    with scripted(tmp_path, opening + "{{ '<think>\\n' }}", pieces) as served:
        assert replies(served, tools=TOOLS) == (THOUGHT, "Sunny.", [])
        assert replies(served, tools=TOOLS, tool_choice=named) == (THOUGHT, "", EXPECTED)


def test_calls_are_read_as_for_kimi(tmp_path):
    template = "{% if tools %}<|tool_calls_section_begin|>{% endif %}{{ '\\n' }}"
    call = ["<|tool_calls_section_begin|>", "<|tool_call_begin|>", "functions.weather:0"]
    call += ["<|tool_call_argument_begin|>", '{"city": "Pa', 'ris"}', "<|tool_call_end|>"]
    with scripted(tmp_path, template, [*call, "<|tool_calls_section_end|>"]) as served:
        assert replies(served, tools=TOOLS) == ("", "", EXPECTED)


def test_a_forced_call_waits_for_reasoning_that_a_message_turns_on_as_for_nemotron_h(tmp_path):
    """SMG cannot tell that the prompt opens the reasoning, so its grammar has no room for any."""
    template = "{% if 'Hi' in messages[0].content %}{{ '<think>\\n' }}{% endif %}"
    named = {"type": "function", "function": {"name": "weather"}}
    with scripted(tmp_path, template, [THOUGHT, "</think>", "Sunny."]) as served:
        message = served.chat("Hi", tools=TOOLS, tool_choice=named).choices[0].message
    [call] = message.tool_calls
    assert message.reasoning_content.strip() == THOUGHT
    assert [(call.function.name, json.loads(call.function.arguments))] == EXPECTED
