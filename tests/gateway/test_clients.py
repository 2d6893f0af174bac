"""OpenAI's and Anthropic's own clients, with a published model."""

import json
import random
import re
from concurrent.futures import ThreadPoolExecutor

import anthropic
import jsonschema
import openai
import pytest
from processes import reserved_address
from serving import Served
from vectors import ROOT

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France?"
MESSAGES = [{"role": "user", "content": QUESTION}]
ANSWER = "The capital of France is Paris."
WEATHER = {
    "type": "object",
    "properties": {
        "city": {"enum": ["Paris", "Rome"]},
        "days": {"type": "integer", "minimum": 1, "maximum": 7},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def served():
    with (
        reserved_address() as address,
        Served(MODEL, "--", "--listen", address, "--no-state-dir") as served,
    ):
        served.native_address = address
        yield served


def test_the_manuals_examples_run(served, capsys):
    [example] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/gateway.md").read_text(), re.S)
    greedy = example.replace('"max_tokens": 20,', '"max_tokens": 20, "extra_body": {"top_k": 1},')
    exec(greedy.replace("http://127.0.0.1:8000", served.url), {})
    assert capsys.readouterr().out.splitlines() == [ANSWER, ANSWER]

    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.S)[1]
    exec(example.replace("127.0.0.1:50051", served.native_address), {})
    france, italy, spain = capsys.readouterr().out.splitlines()
    assert (france, "Rome" in italy, "Madrid" in spain) == (ANSWER, True, True)


def test_chat(served):
    whole = served.chat(QUESTION)
    [choice] = whole.choices
    assert (whole.model, choice.message.content, choice.finish_reason) == (MODEL, ANSWER, "stop")
    *chunks, last = served.chat(QUESTION, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == ANSWER
    assert last.usage.completion_tokens == whole.usage.completion_tokens == 8


def test_completions(served):
    options = {"model": MODEL, "prompt": "1, 2, 3, 4,", "temperature": 0, "max_tokens": 20}
    whole = served.openai.completions.create(**options, stop=", 7")
    assert (whole.choices[0].text, whole.choices[0].finish_reason) == (" 5, 6", "stop")
    assert whole.usage.completion_tokens == 8  # The server stopped too.
    chunks = served.openai.completions.create(**options, stop=", 7", stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == " 5, 6"


def test_responses(served):
    options = {"model": MODEL, "temperature": 0, "max_output_tokens": 16}
    first = served.openai.responses.create(**options, input=QUESTION)
    assert first.output_text == ANSWER
    sequel = {"input": "And of Italy?", "previous_response_id": first.id}
    events = list(served.openai.responses.create(**options, **sequel, stream=True))
    text = "".join(event.delta for event in events if event.type == "response.output_text.delta")
    assert "Rome" in text
    assert events[-1].response.usage.input_tokens > first.usage.total_tokens


def test_messages(served):
    options = {"model": MODEL, "messages": MESSAGES, "max_tokens": 16}
    options["extra_body"] = {"temperature": 0}
    whole = served.anthropic.messages.create(**options)
    assert (whole.content[0].text, whole.stop_reason) == (ANSWER, "end_turn")
    with served.anthropic.messages.stream(**options, stop_sequences=[" is"]) as stream:
        assert "".join(stream.text_stream) == "The capital of France"
        assert stream.get_final_message().stop_sequence == " is"


def test_n_and_log_probabilities(served):
    options = {"n": 3, "temperature": 1.5, "seed": 1, "max_tokens": 6}
    whole = served.chat("Name an animal.", **options, logprobs=True, top_logprobs=3)
    assert len({choice.message.content for choice in whole.choices}) > 1
    for choice in whole.choices:
        drawn = [token.token for token in choice.logprobs.content]
        assert "".join(drawn).startswith(choice.message.content)
        for token in choice.logprobs.content:
            top = [other.logprob for other in token.top_logprobs]
            assert (len(top), top) == (3, sorted(top, reverse=True))
            assert token.logprob <= top[0] <= 0
    streamed = [[], [], []]
    for chunk in served.chat("Name an animal.", **options, logprobs=True, stream=True):
        for choice in chunk.choices:
            streamed[choice.index] += choice.logprobs.content if choice.logprobs else []
    for tokens, choice in zip(streamed, sorted(whole.choices, key=lambda c: c.index), strict=True):
        drawn = [(token.token, token.logprob) for token in choice.logprobs.content]
        assert [(token.token, token.logprob) for token in tokens] == drawn


def test_a_shared_system_prompt_is_reported_as_cached(served):
    system = "You answer questions about geography, and never at length. " * 14

    def ask(question):
        messages = [{"role": "system", "content": system}, {"role": "user", "content": question}]
        return served.chat(messages, max_tokens=1).usage.prompt_tokens_details.cached_tokens

    assert [ask(QUESTION), ask("Where is Rome?")] == [0, 128]
    options = {"model": MODEL, "instructions": system, "input": QUESTION, "max_output_tokens": 16}
    assert served.openai.responses.create(**options).usage.input_tokens_details.cached_tokens == 128
    # SMG writes a constant here. Once it reports the hit, the manual's caveat can go.
    message = served.anthropic.messages.create(
        model=MODEL, system=system, messages=MESSAGES, max_tokens=1
    )
    assert (message.usage.cache_read_input_tokens, message.usage.input_tokens > 128) == (0, True)


def test_a_forced_tool_call(served):
    ask = [{"role": "user", "content": "What is the weather in Paris?"}]
    tools = [{"type": "function", "function": {"name": "weather", "parameters": WEATHER}}]
    forced = {"tools": tools, "tool_choice": {"type": "function", "function": {"name": "weather"}}}
    [call] = served.chat(ask, **forced, max_tokens=60).choices[0].message.tool_calls
    arguments = json.loads(call.function.arguments)
    jsonschema.validate(arguments, WEATHER)
    assert call.function.name == "weather"

    chunks = served.chat(ask, **forced, max_tokens=60, stream=True)
    parts = [part for chunk in chunks for part in chunk.choices[0].delta.tool_calls or []]
    assert json.loads("".join(part.function.arguments or "" for part in parts)) == arguments

    options = {"model": MODEL, "messages": ask, "max_tokens": 60, "extra_body": {"temperature": 0}}
    options |= {"tools": [{"name": "weather", "input_schema": WEATHER}]}
    message = served.anthropic.messages.create(
        **options, tool_choice={"type": "tool", "name": "weather"}
    )
    assert (message.stop_reason, message.content[-1].name) == ("tool_use", "weather")
    jsonschema.validate(message.content[-1].input, WEATHER)


def test_tools_that_the_template_would_not_show_are_refused_unless_forced(served):
    refusal = "tools is not supported: use a tool_choice that forces a call"
    function = {"name": "weather", "parameters": WEATHER}
    with pytest.raises(openai.BadRequestError, match=refusal):
        served.chat(QUESTION, tools=[{"type": "function", "function": function}])
    options = {"model": MODEL, "input": QUESTION, "tools": [{"type": "function", **function}]}
    with pytest.raises(openai.BadRequestError, match=refusal):
        served.openai.responses.create(**options, tool_choice="auto")
    options["tools"].append({"type": "web_search"})  # Each tool is still checked.
    with pytest.raises(openai.BadRequestError, match="'web_search' is not supported"):
        served.openai.responses.create(**options, tool_choice="required")
    tools = [{"name": "weather", "input_schema": WEATHER}]
    with pytest.raises(anthropic.BadRequestError, match=refusal):
        served.anthropic.messages.create(model=MODEL, messages=MESSAGES, max_tokens=1, tools=tools)
    assert served.chat(QUESTION, tools=[]).choices[0].message.content == ANSWER


def test_a_calls_result_can_be_sent_back_under_a_template_that_writes_no_calls(served):
    call = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": "a", "content": "It is sunny."}
    turns = [*MESSAGES, {"role": "assistant", "content": None, "tool_calls": [call]}, result]
    in_chat = served.chat(turns, max_tokens=1).usage.prompt_tokens
    assert in_chat > served.chat(QUESTION, max_tokens=1).usage.prompt_tokens

    call = {"type": "function_call", "call_id": "a", "name": "weather", "arguments": "{}"}
    result = {"type": "function_call_output", "call_id": "a", "output": "It is sunny."}
    response = served.openai.responses.create(
        model=MODEL, input=[*MESSAGES, call, result], max_output_tokens=16
    )
    call = {"type": "tool_use", "id": "a", "name": "weather", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": "It is sunny."}
    turns = [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    message = served.anthropic.messages.create(model=MODEL, messages=MESSAGES + turns, max_tokens=1)
    assert response.usage.input_tokens == message.usage.input_tokens == in_chat


def random_schema(rng, depth=0):
    """Every value of it is short."""
    leaves = [
        {"type": "boolean"},
        {"type": "integer", "minimum": rng.randint(-20, 5), "maximum": rng.randint(6, 99)},
        {"enum": rng.sample(["red", "grün", 'a "b"', "語", 7, None], 3)},
        {"type": "string", "minLength": 1, "maxLength": 4},
        {"type": "string", "pattern": "^[A-F]{2}-[0-9]$"},
    ]
    if depth == 1 and rng.random() < 0.4:
        inner = random_schema(rng, 2)
        return rng.choice(
            [
                {"type": "array", "items": inner, "minItems": 1, "maxItems": 2},
                {"anyOf": [inner, {"type": "null"}]},
            ]
        )
    if depth:
        return rng.choice(leaves)
    names = rng.sample(["a", "id", "name", "size"], rng.randint(1, 2))
    properties = {name: random_schema(rng, 1) for name in names}
    return {
        "type": "object",
        "properties": properties,
        "required": names,
        "additionalProperties": False,
    }


def test_each_of_100_replies_fits_its_own_schema(served):
    def check(seed):
        schema = random_schema(random.Random(seed))
        format = {"type": "json_schema", "json_schema": {"name": "it", "schema": schema}}
        messages = [{"role": "system", "content": ""}, {"role": "user", "content": "JSON:"}]
        reply = served.chat(
            messages, response_format=format, temperature=1, seed=seed, max_tokens=150
        )
        assert reply.choices[0].finish_reason == "stop", reply.choices[0].message.content
        jsonschema.validate(json.loads(reply.choices[0].message.content), schema)

    with ThreadPoolExecutor(50) as pool:
        list(pool.map(check, range(100)))
