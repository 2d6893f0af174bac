"""What becomes of each field of a request, at any depth.

SMG silently drops the fields that it does not know, and some that it does. So a setting passes only
if it is listed here, and any other is refused by name. Tools and messages are different, since
clients send back what replies held: there, the lists are of what SMG would lose.
"""

from dataclasses import replace

from rondo._serve.middleware import Fields, Verdict

# These say who is asking, or hint at caching and billing. No reply depends on them.
_LABELS = """
    user safety_identifier user_profile_id workspace_id metadata client_metadata rid request_id
    service_tier cache_control prompt_cache_key prompt_cache_options prompt_cache_retention
"""

# Values with which a field that is otherwise refused asks for nothing. Many clients send defaults.
_NEUTRAL: dict[str, list[object]] = {
    "add_generation_prompt": [True],
    "bad_words": [[]],
    "best_of": [1],
    "context_management": [[], {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}],
    "echo": [False],
    "frequency_penalty": [0, 0.0],
    "include": [[], ["reasoning.encrypted_content"]],  # SMG honours the second.
    "include_stop_str_in_output": [False],
    "length_penalty": [1, 1.0],
    "logit_bias": [{}],
    "mcp_servers": [[]],
    "min_tokens": [0],
    "modalities": [["text"]],
    "presence_penalty": [0, 0.0],
    "priority": [0],
    "spaces_between_special_tokens": [True],
    "speed": ["standard"],
    "store": [False],
    "stream_reasoning": [True],
    "suffix": [""],
    "top_logprobs": [0],
    "truncation": ["disabled"],
    "use_beam_search": [False],
    "verbosity": ["medium"],
}

# SMG accepts these, but does not send them on. It does send `rid`, as the request's id, so they
# travel in that, and server/gateway/requests.cc reads them back.
_LOGIT_BIAS = {'"logit_bias":{"': Verdict.CARRY}
_MIN_TOKENS = {'"min_tokens":0': Verdict.PASS, '"min_tokens":': Verdict.CARRY}
_RETURN_LOGPROB = {'"return_logprob":true': Verdict.CARRY}
# SMG clamps a seed to 32 bits, so all larger ones would give one reply.
_SEED = {'"seed":': Verdict.SHORTEN_SEED}

_SHARED = f"model stream temperature top_p {_LABELS}"
_SAMPLING = """
    n max_tokens stop stop_token_ids ignore_eos top_k min_p presence_penalty frequency_penalty
    repetition_penalty regex ebnf skip_special_tokens no_stop_trim
"""
_VLLM_ALTERNATIVES = {
    "guided_choice": "regex",
    "guided_grammar": "ebnf",
    "guided_regex": "regex",
    "include_stop_str_in_output": "no_stop_trim",
    "prompt_logprobs": "return_logprob in /generate",
}
_OWN_TOOL = "a tool that has a schema, and that the client runs"


def _of_types(types: str, instead: str) -> Fields:
    return Fields(only={"type": types.split()}, instead={"type": instead}, others_pass=True)


def _tool(types: str, **inner: Fields) -> Fields:
    """SMG leaves a tool of any other type out of the prompt, and runs none."""
    return Fields(
        # Only a forced call is held to its schema. SMG has a grammar for the others, but it does
        # not bind once a model has reasoned.
        special={'"strict":true': Verdict.NEEDS_CHOICE},
        only={
            "type": types.split(),
            "allowed_callers": [["direct"]],
            "async": [False],
            "defer_loading": [False],
            "format": [{"type": "text"}],
            "input_examples": [[]],
            "strict": [False, True],
        },
        instead={
            "type": _OWN_TOOL,
            "format": "a function's parameters",
            "input_examples": "the tool's description",
            "strict": "false, or a tool_choice that forces a call",
        },
        inner=inner,
        others_pass=True,
    )


def _choices(name: str, values: str) -> dict[str, Verdict]:
    """Values of a `tool_choice` that force a call, or forbid any."""
    return {f'"{name}":"{value}"': Verdict.MAKES_CHOICE for value in values.split()}


_OPENAI_CHOICES = _choices("tool_choice", "required none")
_OPENAI_CHOICE = replace(
    _of_types("allowed_tools", instead=_OWN_TOOL),  # SMG reads a hosted tool as "auto".
    special=_choices("type", "function custom") | _choices("mode", "required"),
)
_STREAM_OPTIONS = Fields(passed="include_usage", only={"include_obfuscation": [False]})
# The schema is enforced whatever `strict` says. The description is a hint.
_SCHEMA = Fields(passed="type name schema strict description")

_CHAT = Fields(
    passed=f"""{_SHARED} {_SAMPLING}
        max_completion_tokens logprobs top_logprobs parallel_tool_calls reasoning_effort
        separate_reasoning chat_template_kwargs continue_final_message
    """,
    only=_NEUTRAL,
    special=_LOGIT_BIAS | _MIN_TOKENS | _SEED | _OPENAI_CHOICES,
    instead={
        **_VLLM_ALTERNATIVES,
        "add_generation_prompt": "continue_final_message alone",
        "function_call": "tool_choice",
        "functions": "tools",
        "guided_json": "response_format",
        "structured_outputs": "response_format, regex or ebnf",
        "verbosity": "a system message",
    },
    inner={
        "messages": Fields(
            instead={"audio": "text", "function_call": "tool_calls"}, others_pass=True
        ),
        "response_format": Fields(passed="type", inner={"json_schema": _SCHEMA}),
        "stream_options": replace(_STREAM_OPTIONS, passed="include_usage continuous_usage_stats"),
        "thinking": Fields(
            passed="type effort budget_tokens",
            instead=dict.fromkeys(["clear_thinking", "keep"], "chat_template_kwargs"),
        ),
        "tool_choice": _OPENAI_CHOICE,
        "tools": _tool("function", function=_tool("function")),
    },
)

_COMPLETIONS = Fields(
    passed=f"{_SHARED} {_SAMPLING} prompt echo min_tokens json_schema",
    only=_NEUTRAL,
    special=_LOGIT_BIAS | _SEED,
    instead={
        **_VLLM_ALTERNATIVES,
        "guided_json": "json_schema",
        "logprobs": "/v1/chat/completions, or return_logprob in /generate",
        "response_format": "json_schema",
        "structured_outputs": "json_schema, regex or ebnf",
    },
    inner={"stream_options": _STREAM_OPTIONS},
)

_PART = _of_types("input_text output_text reasoning_text refusal", instead="input_text")
_RESPONSES = Fields(
    passed=f"""{_SHARED}
        instructions max_output_tokens parallel_tool_calls max_tool_calls previous_response_id
        store background
    """,
    only=_NEUTRAL,
    special=_OPENAI_CHOICES | {'"previous_response_id":"': Verdict.CONTINUES},
    # SMG leaves out of the prompt a conversation's initial items, its tool calls and their results,
    # and all items after its first 100.
    instead={"conversation": "previous_response_id"},
    inner={
        "input": Fields(inner={"content": _PART, "output": _PART}, others_pass=True),
        "reasoning": Fields(
            passed="effort",
            only={"context": ["auto"], "mode": ["standard"], "summary": ["auto"]},
            instead={"summary": "auto, and read the reasoning item's content"},
        ),
        "stream_options": _STREAM_OPTIONS,
        "text": Fields(
            only={"verbosity": ["medium"]},
            instead={"verbosity": "instructions"},
            inner={"format": _SCHEMA},
        ),
        "tool_choice": _OPENAI_CHOICE,
        "tools": _tool("function custom namespace", tools=_tool("function custom")),
    },
)

_BLOCK = replace(
    _of_types("text document tool_use tool_result thinking redacted_thinking", instead="text"),
    inner={
        "citations": Fields(only={"enabled": [False]}, others_pass=True),
        "content": _of_types("text", instead="text"),  # Of a tool's result.
    },
)
_MESSAGES = Fields(
    passed=f"{_SHARED} system max_tokens stop_sequences top_k",
    only=_NEUTRAL,
    inner={
        "messages": Fields(inner={"content": _BLOCK}, others_pass=True),
        "output_config": Fields(passed="effort", instead={"format": "a forced tool"}),
        # Anthropic's API needs a budget with `enabled`, but does not itself enforce it.
        "thinking": Fields(
            passed="type budget_tokens",
            only={"display": ["summarized"]},
            instead={"display": "summarized, and pass over the thinking blocks"},
        ),
        "tool_choice": Fields(
            passed="type name disable_parallel_tool_use", special=_choices("type", "any tool none")
        ),
        "tools": _tool("custom"),
    },
)

# The only API in which SMG returns a prompt's log-probabilities. It gives no top tokens there, and
# streams none.
_GENERATE = Fields(
    passed="model text input_ids",
    only={
        "logprob_start_len": [0],
        "return_logprob": [False],
        "stream": [False],
        "top_logprobs_num": [0],
    },
    special=_RETURN_LOGPROB,
    inner={"sampling_params": Fields(passed="max_new_tokens temperature")},
)


def _with_unseen_tools(api: Fields) -> Fields:
    """A model that is not shown the tools cannot choose one, but a grammar can force a call."""
    advice = "a tool_choice that forces a call or is none, since the chat template shows no tools"
    return replace(
        api,
        special={**api.special, '"tools":[{': Verdict.NEEDS_CHOICE},
        instead={**api.instead, "tools": advice},
    )


def fields_by_path(shows_tools: bool) -> dict[str, Fields]:
    """By the start of a request's path. SMG has more APIs, which ignore fields in the same way."""
    apis = {"/v1/chat/completions": _CHAT, "/v1/responses": _RESPONSES, "/v1/messages": _MESSAGES}
    if not shows_tools:
        apis = {path: _with_unseen_tools(api) for path, api in apis.items()}
    return apis | {
        "/v1/completions": _COMPLETIONS,
        "/generate": _GENERATE,
        "/v1/tokenize": Fields(passed="model prompt"),
        "/v1/detokenize": Fields(passed="model tokens skip_special_tokens"),
    }
