"""A tiny seeded checkpoint of any architecture: its default configuration, with every size cut down."""

import dataclasses
import tomllib
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

_TABLES = tomllib.loads(Path(__file__).with_name("sizes.toml").read_text())
_SIZES = {name: int(size) for size, names in _TABLES.pop("sizes").items() for name in names.split()}
_SPECIALS = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
_MOST_PARAMETERS = 50_000_000


def save_checkpoint(folder, model_type, auto_class, **settings):
    config = tiny_config(transformers.CONFIG_MAPPING[model_type], settings)
    with torch.device("meta"):
        count = auto_class.from_config(config).num_parameters()
    assert count < _MOST_PARAMETERS, f"it still has {count:,} parameters"
    torch.manual_seed(0)
    model = auto_class.from_config(config)
    # As they start, weights are too small, and gains and biases too regular, to show a wrong step.
    for weight in model.parameters():
        if weight.is_floating_point():
            spread = 0.1 if weight.dim() < 2 else 0.6 * weight.shape[-1] ** -0.5
            weight.data += spread * torch.randn_like(weight)
    model.save_pretrained(folder)
    _byte_tokenizer(ends=config.is_encoder_decoder or not model.can_generate()).save_pretrained(folder)


def tiny_config(config_class, settings):
    """Whatever a configuration derives from its sizes, such as its layer types, it derives again."""
    fields = {field.name: field.default for field in dataclasses.fields(config_class)}
    values = {name: _SIZES[name] for name in fields if name in _SIZES}
    # A token that stands for an image or a sound must be in the vocabulary, and in no text.
    values |= {
        name: 4
        for name, default in fields.items()
        if name.endswith(("token_id", "token_index")) and name not in _SIZES and isinstance(default, int)
    }
    if "forced_eos_token_id" in fields:
        values["forced_eos_token_id"] = None
    if "kv_lora_rank" in fields:  # latent attention has no groups
        values["num_key_value_heads"] = values["num_attention_heads"]
    if fields.get("is_encoder_decoder"):
        values["decoder_start_token_id"] = 0
    own = _TABLES.get(config_class.model_type, {}) | settings
    if config_class.sub_configs:
        usual = config_class()
        for name in config_class.sub_configs:
            if part := getattr(usual, name, None):
                values[name] = tiny_config(type(part), own.get(name, {})).to_dict()
    own = {name: value for name, value in own.items() if name not in config_class.sub_configs}
    return config_class(**values | own)


def _byte_tokenizer(*, ends):
    tokens = [*_SPECIALS.values(), "<media>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>" if ends else "<s> $A",
        pair="<s> $A </s> $B </s>",
        special_tokens=[("<s>", 0), ("</s>", 2)],
    )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, model_max_length=200, **_SPECIALS)
