import pytest
from checkpoints import END, START, TEMPLATE, byte_level
from servers import write_random_checkpoint


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A random model with a token for each byte and a chat template. It seldom ends a reply."""
    folder = tmp_path_factory.mktemp("checkpoints") / "tiny"
    tokenizer = byte_level()
    tokenizer.add_special_tokens([START, END])
    size = tokenizer.get_vocab_size()
    write_random_checkpoint(folder, f"--vocabulary-size={size}")
    tokenizer.save(str(folder / "tokenizer.json"))
    plain = TEMPLATE.replace("{% generation %}", "").replace("{% endgeneration %}\n", "")
    tools = "{% if tools %}{{ tools | length }} tools{% endif %}"
    (folder / "chat_template.jinja").write_text(tools + plain.replace("{{ eos_token }}", END))
    return folder


@pytest.fixture(autouse=True)
def state_home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state-home"))
