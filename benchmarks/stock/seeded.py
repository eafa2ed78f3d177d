"""A decoder of Qwen3-1.7B's shape. Speed does not depend on the weights' values, so they are seeded."""

import itertools

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen3Config

from benchmarks.plan import BUILD, progress
from benchmarks.texts import manual_words

SEEDED = "seeded"
_VOCABULARY = 151_936


def write_decoder(layers: int) -> str:
    """Its folder, which is kept between runs."""
    folder = BUILD / "models" / f"qwen3-{layers}-layers"
    if not (folder / "tokenizer.json").exists():
        progress(f"writing {folder}")
        config = Qwen3Config(
            vocab_size=_VOCABULARY,
            hidden_size=2048,
            intermediate_size=6144,
            num_hidden_layers=layers,
            num_attention_heads=16,
            num_key_value_heads=8,
            head_dim=128,
            max_position_embeddings=40_960,
            rope_parameters={"rope_type": "default", "rope_theta": 1e6},
            tie_word_embeddings=True,
            eos_token_id=0,
        )
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        _tokenizer().save_pretrained(folder)
    return str(folder)


def _tokenizer() -> PreTrainedTokenizerFast:
    """A token for each word of the corpus, and made-up words for the rest, so that any answer reads back."""
    spelled = (f"▁{word}" for word in (*manual_words(), *(f"word{number}" for number in range(_VOCABULARY))))
    tokens = itertools.islice(dict.fromkeys(["<end>", "<unknown>", *spelled]), _VOCABULARY)
    tokenizer = Tokenizer(models.WordLevel({token: at for at, token in enumerate(tokens)}, "<unknown>"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>", unk_token="<unknown>")
