"""Each field of a request either has its effect, or is refused by name."""

import json
import shutil

import anthropic
import openai
import pytest
from checkpoints import byte_level
from serving import Served, fetch

CHAT, COMPLETIONS, RESPONSES, MESSAGES = "chat/completions", "completions", "responses", "messages"
TEXT = 'say \\", "cache_salt": {"logit_bias": 1} {['  # It only looks like fields.
TURNS = [{"role": "user", "content": TEXT}]
BODIES = {
    CHAT: {"messages": TURNS, "max_tokens": 16},
    COMPLETIONS: {"prompt": TEXT, "max_tokens": 16},
    RESPONSES: {"input": TEXT, "max_output_tokens": 16},
    MESSAGES: {"messages": TURNS, "max_tokens": 16},
}
Z = byte_level().token_to_id("z")
EVERYWHERE = {
    "cache_salt": "secret",
    "guided_json": {"type": "object"},
    "guided_choice": ["a"],
    "structured_outputs": {"regex": "a"},
    "suffix": "a",
    "best_of": 10,
    "prompt_logprobs": 1,
    "bad_words": ["a"],
    "allowed_token_ids": [1],
    "prediction": {"type": "content", "content": "a"},
    "audio": {"voice": "alloy", "format": "wav"},
    "modalities": ["text", "audio"],
    "lora_path": "a",
    "temprature": 0,
}
REFUSED = {
    CHAT: {"echo": True, "functions": [{"name": "f"}], "add_generation_prompt": False},
    COMPLETIONS: {"logprobs": 0, "response_format": {"type": "json_object"}},
    RESPONSES: {"stop": "a", "top_k": 1, "seed": 1, "presence_penalty": 0.5, "truncation": "auto"},
    MESSAGES: {"container": "a", "min_tokens": 2, "inference_geo": "us"},
}

# The keys and the values of a schema are the user's own, whatever they look like.
SCHEMA = {"type": "object", "properties": {"strict": {"const": {"strict": True, "type": "mcp"}}}}
FUNCTION = {"name": "f", "parameters": SCHEMA}
TOOLS = {
    CHAT: lambda **more: {"type": "function", "function": FUNCTION | more},
    RESPONSES: lambda **more: {"type": "function"} | FUNCTION | more,
    MESSAGES: lambda **more: {"name": "f", "input_schema": SCHEMA} | more,
}
FILE = {"type": "input_file", "filename": "a.txt", "file_data": "YQ=="}
DOCUMENT = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "a"}}
FOUND = {"type": "search_result", "source": "a", "title": "a", "content": []}


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def after_a_call(**result):
    call = {"type": "tool_use", "id": "a", "name": "f", "input": {"content": [FOUND]}}
    result |= {"type": "tool_result", "tool_use_id": "a"}
    return [*TURNS, {"role": "assistant", "content": [call]}, *user(result)]


# By what the refusal names.
REFUSED_WITHIN = {
    CHAT: {
        "messages.function_call": {"messages": [{"role": "assistant", "function_call": FUNCTION}]},
        "response_format.schema": {"response_format": {"type": "json_object", "schema": SCHEMA}},
        "stream_options.include_obfuscation": {"stream_options": {"include_obfuscation": True}},
        "thinking.keep": {"thinking": {"type": "enabled", "keep": "all"}},
        "tools.type 'custom'": {"tools": [{"type": "custom", "custom": {"name": "f"}}]},
    },
    COMPLETIONS: {
        "stream_options.include_usgae": {"stream_options": {"include_usgae": True}},
    },
    RESPONSES: {
        "input.content.type 'input_file'": {"input": user(FILE)},
        "input.content.type 'input_image'": {
            "input": user({"type": "input_image", "file_id": "a"})
        },
        "input.output.type 'input_file'": {
            "input": [{"type": "custom_tool_call_output", "call_id": "a", "output": [FILE]}]
        },
        "reasoning.context": {"reasoning": {"effort": "low", "context": "all_turns"}},
        "reasoning.mode": {"reasoning": {"mode": "pro"}},
        "reasoning.summary": {"reasoning": {"summary": "detailed"}},
        "text.verbosity": {"text": {"format": {"type": "text"}, "verbosity": "low"}},
        "tool_choice.type 'file_search'": {"tool_choice": {"type": "file_search"}},
        "tools.defer_loading": {"tools": [TOOLS[RESPONSES](defer_loading=True)]},
        "tools.tools.format": {
            "tools": [{"type": "namespace", "tools": [{"format": {"type": "grammar"}}]}]
        },
        "tools.type 'code_interpreter'": {"tools": [{"container": {}, "type": "code_interpreter"}]},
        "tools.type 'web_search'": {"tools": [TOOLS[RESPONSES](), {"type": "web_search"}]},
    },
    MESSAGES: {
        "messages.content.citations.enabled": {
            "messages": user(DOCUMENT | {"citations": {"enabled": True}})
        },
        "messages.content.content.type 'document'": {"messages": after_a_call(content=[DOCUMENT])},
        "messages.content.type 'search_result'": {"messages": user(DOCUMENT, FOUND)},
        "output_config.format": {"output_config": {"format": {"type": "json_schema"}}},
        "output_config.task_budget": {"output_config": {"task_budget": {"total": 20_000}}},
        "thinking.display": {"thinking": {"type": "adaptive", "display": "omitted"}},
        "tools.allowed_callers": {"tools": [TOOLS[MESSAGES](allowed_callers=["code_execution"])]},
        "tools.input_examples": {"tools": [TOOLS[MESSAGES](input_examples=[{}])]},
        "tools.type 'bash_20250124'": {"tools": [{"name": "bash", "type": "bash_20250124"}]},
        "tools.type 'web_search_20250305'": {
            "tools": [{"name": "web_search", "max_uses": 2, "type": "web_search_20250305"}]
        },
    },
}
HINTS = {
    CHAT: {"thinking": {"type": "enabled", "budget_tokens": 1024, "effort": "high"}},
    RESPONSES: {
        "reasoning": {"effort": "high", "summary": "auto", "context": None},
        "text": {"verbosity": "medium", "format": {"type": "text"}},
    },
    MESSAGES: {
        "thinking": {"type": "adaptive", "budget_tokens": 0, "display": "summarized"},
        "output_config": {"effort": "high", "format": None},
    },
}


@pytest.fixture(scope="module")
def served(tiny):
    with Served(tiny) as served:
        yield served


def post(served, api, indent=None, **fields):
    body = {"model": "tiny", "temperature": 0} | BODIES[api] | fields
    status, text = fetch(f"{served.url}/v1/{api}", json.dumps(body, indent=indent).encode())
    return status, json.loads(text)


def say(served, api, **fields):
    status, reply = post(served, api, **fields)
    assert status == 200, reply
    if api in (RESPONSES, MESSAGES):
        return (reply["output"][0] if api == RESPONSES else reply)["content"][0]["text"]
    choice = reply["choices"][-1]
    return choice["message"]["content"] if api == CHAT else choice["text"]


@pytest.mark.parametrize("api", BODIES)
def test_a_field_that_smg_would_ignore_is_refused_by_name(served, api):
    for name, value in (EVERYWHERE | REFUSED[api]).items():
        for stream, indent in (False, None), (True, 2):
            status, reply = post(served, api, indent, **{name: value}, stream=stream)
            assert (status, f"{name} is not supported" in reply["error"]["message"]) == (400, True)
            assert "secret" not in str(reply)


@pytest.mark.parametrize("api", BODIES)
def test_a_field_within_another_is_refused_by_its_path(served, api):
    for name, fields in REFUSED_WITHIN[api].items():
        for stream, indent in (False, None), (True, 2):
            status, reply = post(served, api, indent, **fields, stream=stream)
            assert status == 400, name
            assert f'"{name} is not supported' in reply["error"]["message"]


@pytest.mark.parametrize("api", HINTS)
def test_hints_pass(served, api):
    assert say(served, api, **HINTS[api]) == say(served, api, indent=1, **HINTS[api])


def test_a_history_passes_whatever_its_calls_hold(served):
    messages = after_a_call(content=[{"type": "text", "text": TEXT}], is_error=True)
    assert say(served, MESSAGES, messages=messages) == say(
        served, MESSAGES, messages=after_a_call(content=TEXT)
    )


@pytest.mark.parametrize("api", TOOLS)
def test_a_strict_tool_is_refused_where_no_grammar_would_hold_its_calls(served, api):
    auto, none = ({"type": word} if api == MESSAGES else word for word in ("auto", "none"))
    strict = [TOOLS[api](strict=True)]
    for choice in None, auto:
        assert post(served, api, tools=[TOOLS[api](strict=False)], tool_choice=choice)[0] == 200
        status, reply = post(served, api, tools=strict, tool_choice=choice)
        assert (status, "strict is not supported" in reply["error"]["message"]) == (400, True)
    assert post(served, api, tools=strict, tool_choice=none)[0] == 200
    assert post(served, api, indent=1, tool_choice=none, tools=strict)[0] == 200


@pytest.mark.parametrize("path", ["v1/embeddings", "v1/decisions", "v1/interactions"])
def test_smgs_apis_whose_fields_are_not_checked_are_closed(served, path):
    assert fetch(f"{served.url}/{path}", b'{"text": "a", "model": "tiny"}') == (404, "")


def test_generate_scores_a_prompt_as_its_tokens_were_drawn(served):
    def generate(tokens=1, **fields):
        sampling = {"max_new_tokens": tokens, "temperature": 0}
        body = {"model": "tiny", "sampling_params": sampling} | fields
        status, text = fetch(f"{served.url}/generate", json.dumps(body).encode())
        return json.loads(text)[0]["meta_info"] if status == 200 else text

    drawn = generate(8, text="zz", return_logprob=True)["output_token_logprobs"]
    values, ids = zip(*drawn, strict=True)
    prompt = [Z, Z, *map(int, ids)]
    scored = generate(input_ids=prompt, return_logprob=True)["input_token_logprobs"]
    assert ([id for _, id in scored], scored[0][0], len(values)) == (prompt, None, 8)
    assert [value for value, _ in scored[2:]] == pytest.approx(values, abs=0.05)
    assert not generate(text="zz", return_logprob=False).get("input_token_logprobs")
    for name, value in {"stream": True, "top_logprobs_num": 1, "logprob_start_len": 1}.items():
        assert f"{name} is not supported" in generate(text="zz", **{name: value})


def test_stored_conversations_are_refused(served):
    with pytest.raises(openai.NotFoundError):
        served.openai.conversations.create(items=TURNS)
    for conversation in "conv_1", {"id": "conv_1"}:
        with pytest.raises(openai.BadRequestError, match=r"conversation .* previous_response_id"):
            served.openai.responses.create(model="tiny", input="a", conversation=conversation)


@pytest.mark.parametrize("calls", ["", "{{ messages[0].tool_calls or '' }}"])
def test_a_template_keeps_its_white_space_and_backslashes(tiny, tmp_path, calls):
    folder = shutil.copytree(tiny, tmp_path / "tiny")
    (folder / "chat_template.jinja").write_text("\n{{ messages[0].content }}" + calls + "\\n ")
    with Served(folder) as served:  # A token for each byte.
        assert served.chat("a", max_tokens=1).usage.prompt_tokens == len("\na\\n ")


def test_text_can_be_tokenized_and_back(served):
    _, text = fetch(f"{served.url}/v1/tokenize", b'{"model": "tiny", "prompt": "zz"}')
    assert json.loads(text)["tokens"] == [Z, Z]
    body = json.dumps({"model": "tiny", "tokens": [Z, Z]}).encode()
    assert json.loads(fetch(f"{served.url}/v1/detokenize", body)[1])["text"] == "zz"


def test_the_stock_clients_raise_a_refusal(served):
    with pytest.raises(openai.BadRequestError, match=r"guided_regex .* use regex"):
        served.chat("a", extra_body={"guided_regex": "a"})
    with pytest.raises(openai.BadRequestError, match=r"'web_search' .* use a tool that"):
        served.openai.responses.create(model="tiny", input="a", tools=[{"type": "web_search"}])
    options = {"model": "tiny", "messages": TURNS}
    options["tools"] = [{"type": "bash_20250124", "name": "bash"}]
    with pytest.raises(anthropic.BadRequestError, match="'bash_20250124'"):
        served.anthropic.messages.create(**options, max_tokens=1)
    with pytest.raises(anthropic.BadRequestError, match="'bash_20250124'"):
        served.anthropic.messages.count_tokens(**options)


@pytest.mark.parametrize("api", BODIES)
def test_labels_nulls_and_defaults_change_nothing(served, api):
    idle = {"user": "a" * 200_000, "metadata": {"user_id": "a"}, "presence_penalty": 0.0}
    if api != RESPONSES:  # There SMG refuses all that it does not know.
        idle |= dict.fromkeys(EVERYWHERE) | {"best_of": 1, "modalities": ["text"], "logit_bias": {}}
    assert say(served, api, **idle) == say(served, api, indent=1, **idle) == say(served, api)


@pytest.mark.parametrize("api", BODIES)
def test_sampling_fields_have_their_effects(served, api):
    greedy = say(served, api)
    assert say(served, api, temperature=1, top_p=1e-6) == greedy != say(served, api, temperature=1)
    if api != RESPONSES:
        assert say(served, api, temperature=1, top_k=1) == greedy
    if api in (CHAT, COMPLETIONS):
        assert say(served, api, temperature=1, min_p=1) == greedy
        for penalty in {"presence_penalty": -2}, {"frequency_penalty": -2}:
            assert say(served, api, **penalty) != greedy
        assert say(served, api, repetition_penalty=0.1) != greedy


@pytest.mark.parametrize("api", [CHAT, COMPLETIONS])
def test_the_fields_that_smg_would_drop_reach_the_server(served, api):
    z = {"logit_bias": {str(Z): 100, "5": -0.5}}
    assert say(served, api, **z, n=2) == say(served, api, indent=1, **z) == "z" * 16
    assert post(served, api, **z)[1]["id"] != post(served, api, **z)[1]["id"]
    for least in 0, 2:
        _, reply = post(served, api, **z, stop_token_ids=[Z], min_tokens=least)
        assert reply["usage"]["completion_tokens"] == least + 1
    status, reply = post(served, api, logit_bias={"z": 1})
    assert (status, "logit_bias" in reply["error"]["message"]) == (400, True)


@pytest.mark.parametrize("api", [CHAT, COMPLETIONS])
def test_large_seeds_give_different_replies(served, api):
    def sample(seed, **fields):
        return say(served, api, temperature=1, seed=seed, **fields)

    assert len({sample(seed) for seed in (2**32, 2**32 + 1, 2**63 - 1, -(2**40), 10**12)}) == 5
    assert sample(10**12 + 7) == sample(10**12 + 7, indent=1, min_tokens=1) == sample(7)


def test_the_shape_of_the_text_can_be_chosen(served):
    stopped = {"logit_bias": {str(Z): 100}, "stop": "zz"}
    for api in CHAT, COMPLETIONS:
        assert say(served, api, **stopped, no_stop_trim=True) == "zz"
        for grammar in {"regex": "abc"}, {"ebnf": 'root ::= "abc"'}:
            assert say(served, api, **grammar, stop_token_ids=[Z]) == "abc"
    assert say(served, COMPLETIONS, echo=True) == TEXT + say(served, COMPLETIONS)
    assert say(served, COMPLETIONS, json_schema='{"const": 12}', stop_token_ids=[Z]) == "12"


@pytest.mark.parametrize(
    "body", [b"", b"{", b"{}", b"[]", b'{"a', b'{"seed":1234567890', b'{"\\', b'{"tools":[["type":']
)
def test_a_malformed_body_is_a_400(served, body):
    assert fetch(f"{served.url}/v1/{CHAT}", body)[0] == 400


def test_the_largest_body_is_checked_to_its_end(served):
    status, reply = post(served, CHAT, user="a" * 10_400_000, min_tokens=1, cache_salt="a")
    assert (status, "cache_salt" in reply["error"]["message"]) == (400, True)


def test_a_long_conversation_is_checked_to_its_end(served):
    messages = after_a_call(content=[{"type": "text", "text": "a" * 1000}]) * 300 + user(FOUND)
    status, reply = post(served, MESSAGES, messages=messages)
    assert (status, "'search_result'" in reply["error"]["message"]) == (400, True)
