"""Models that are scripted to reason and to call a tool, and a reader of their replies."""

import json

from checkpoints import END, START, byte_level, write_scripted
from serving import Served

THOUGHT = "I should look."
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris"]}},
    "required": ["city"],
    "additionalProperties": False,
}
FUNCTION = {"name": "weather", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
EXPECTED = [("weather", {"city": "Paris"})]


def serve_scripted(folder, template, pieces):
    """The model says `pieces`, a token each, after a newline, and goes on from any of them."""
    tokenizer = byte_level()
    tokenizer.add_tokens(["<think>", *pieces])
    tokenizer.add_special_tokens([START, END])
    script = tokenizer.encode("\n").ids + [tokenizer.token_to_id(p) for p in [*pieces, END]]
    write_scripted(folder, tokenizer.get_vocab_size(), script, eos_token_id=script[-1])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(template)
    return Served(folder)


def chat(served, stream, thinks, **options):
    """Returns the reasoning, the text and the calls."""
    options |= {
        "max_tokens": 100,
        "extra_body": {"chat_template_kwargs": {"enable_thinking": thinks}},
    }
    if not stream:
        messages = [served.chat("Hi", **options).choices[0].message]
    else:
        messages = [chunk.choices[0].delta for chunk in served.chat("Hi", **options, stream=True)]
    calls = {}
    for message in messages:
        for index, part in enumerate(message.tool_calls or []):
            call = calls.setdefault(part.index if stream else index, ["", ""])
            call[0] += part.function.name or ""
            call[1] += part.function.arguments or ""
    return (
        "".join(getattr(message, "reasoning_content", None) or "" for message in messages).strip(),
        "".join(message.content or "" for message in messages).strip(),
        [(name, json.loads(arguments)) for name, arguments in calls.values()],
    )
