"""Which of SMG's parsers reads a model's reasoning and its calls of tools.

SMG would go by the model's name, which a fine-tune or `--name` changes. The chat template shows the
format itself, since it writes earlier replies in it.

These are formats of SMG's reader Symphony, in which one parser reads both. Its older, separate
parsers take a forced call, or JSON under a schema, for the reasoning of a model that thinks.
"""

# A parser, and what a template of its format has. The first that matches counts.
_FORMATS = (
    ("qwen3_tagged", ["<tool_call>", "<function="]),  # Qwen3.5 and Nemotron 3.
    ("qwen3", ["<tool_call>", "<think>"]),
    ("qwen2.5", ["<tool_call>"]),  # Granite 4.0 and Falcon-H1 too.
    ("lfm2.5", ["List of tools: "]),
    ("olmo3", ["<function_calls>", "tools"]),  # Not Olmo Think: this parser reads no reasoning.
    ("llama_nemotron", ["<TOOLCALL>"]),
    ("kimik2", ["<|tool_calls_section_begin|>"]),  # An older parser.
    ("llama", ["Environment: ipython"]),  # Older too. `json` misses a call after <|python_tag|>.
    ("qwen3", ["think>"]),
)


def choose_parser(template: str) -> str:
    matches = (name for name, signs in _FORMATS if all(sign in template for sign in signs))
    return next(matches, "json")
