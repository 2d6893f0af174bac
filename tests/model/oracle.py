"""Builds models of transformers with random parameters, and compares the server with them."""

import json

import transformers
from served import check_checkpoint, randomize
from transformers.models.auto import modeling_auto


def build(folder, config):
    """The model that transformers makes of this very config.json."""
    (folder / "config.json").write_text(json.dumps(config))
    # By the name of the class, since importing FLA takes "mamba2" over in the Auto classes.
    names = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    if "text_config" in config:
        names = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    model_class = getattr(transformers, names[config["model_type"]])
    return model_class(model_class.config_class.from_pretrained(folder))


def save(model, folder, **options):
    """Keeps the folder's config.json, which transformers would rewrite in its newest spelling."""
    config = (folder / "config.json").read_text()
    model.save_pretrained(folder, **options)
    (folder / "config.json").write_text(config)


def write_random(folder, config, **options):
    model = randomize(build(folder, config))
    save(model, folder, **options)
    return model


def check_language_model(folder, model, ids):
    # Each in one call, since the one-token step of transformers ignores time_step_limit.
    def logits_of(ids):
        return model(ids[None], use_cache=False).logits[0]

    hidden = model.base_model(ids[None], use_cache=False).last_hidden_state[0]
    check_checkpoint(folder, ids, hidden, logits_of)
