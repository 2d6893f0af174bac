"""A random language model whose tokenizer has a few whole words, for tests of text controls."""

import json

from servers import write_random_checkpoint
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

WORDS = ['{"', '":', '",', '"}', "true", "false", "null", "ab", "abc", "bca", "12", " the", "é"]
END, SPECIAL, REASONING_END = "<|end|>", "<|special|>", "</think>"
VOCABULARY_SIZE = 277  # Some rows of the head are padding, and the last word of a mask is partial.


def make_tokenizer():
    splitter = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    words = [splitter.pre_tokenize_str(word)[0][0] for word in WORDS]
    pieces = [*sorted(splitter.alphabet()), *words]
    tokenizer = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = splitter, decoders.ByteLevel()
    tokenizer.add_special_tokens([END, SPECIAL])
    tokenizer.add_tokens([AddedToken(REASONING_END, special=False)])
    return tokenizer


TOKENIZER = make_tokenizer()
END_ID = TOKENIZER.token_to_id(END)


def write_worded(folder, **generation_config):
    size = str(VOCABULARY_SIZE)
    write_random_checkpoint(folder, "--vocabulary-size", size)
    TOKENIZER.save(str(folder / "tokenizer.json"))
    config = {"eos_token_id": END_ID, **generation_config}
    (folder / "generation_config.json").write_text(json.dumps(config))
    return folder


def id_of(text):
    [id] = [id for id in range(TOKENIZER.get_vocab_size()) if text_of([id]) == text]
    return id


def text_of(ids):
    return TOKENIZER.decode(list(ids), skip_special_tokens=False)


def finished(generation):
    list(generation)
    return generation
