"""Large models with seeded weights, since speed does not depend on their values.

`python -m benchmarks.shapes NAME` writes one and prints its folder, which is kept between runs.
"""

import itertools
import json
import shutil
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.machine import DEVICE
from benchmarks.plan import BUILD, progress
from benchmarks.texts import SMALL_MODELS, manual_words

_VOCABULARY = 151_936


def write_shape(name: str, quick: bool = False) -> str:
    """Its folder. A quick one has two layers."""
    layers, write = SHAPES[name]
    folder = BUILD / "models" / (f"{name}-quick" if quick else name)
    if not folder.exists():
        progress(f"writing {folder}")
        draft = folder.with_name(f"{folder.name}-draft")
        shutil.rmtree(draft, ignore_errors=True)
        write(draft, 2 if quick else layers)
        draft.rename(folder)
    return str(folder)


def _write_qwen3(folder: Path, layers: int, **sizes: int) -> None:
    from transformers import AutoModelForCausalLM, Qwen3Config

    config = Qwen3Config(
        vocab_size=_VOCABULARY,
        num_hidden_layers=layers,
        num_key_value_heads=8,
        head_dim=128,
        max_position_embeddings=40_960,
        rope_parameters={"rope_type": "default", "rope_theta": 1e6},
        tie_word_embeddings=True,
        eos_token_id=0,
        **sizes,
    )
    _write_weights(folder, partial(AutoModelForCausalLM.from_config, config, dtype="bfloat16"))
    _word_tokenizer().save_pretrained(folder)


def _write_bge_large(folder: Path, layers: int) -> None:
    """MiniLM has the same vocabulary and the same list of modules."""
    from huggingface_hub import hf_hub_download
    from transformers import AutoTokenizer, BertConfig, BertModel

    config = BertConfig(
        hidden_size=1024, intermediate_size=4096, num_attention_heads=16, num_hidden_layers=layers
    )
    _write_weights(folder, partial(BertModel, config))
    AutoTokenizer.from_pretrained(SMALL_MODELS["embed"]).save_pretrained(folder)
    shutil.copyfile(hf_hub_download(SMALL_MODELS["embed"], "modules.json"), folder / "modules.json")
    pooling = {
        "word_embedding_dimension": 1024,
        "pooling_mode_cls_token": True,
        "pooling_mode_mean_tokens": False,
    }
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
    (folder / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": 512}))


def _write_weights(folder: Path, make: Callable[[], Any]) -> None:
    """A GPU draws them in a moment, and a CPU in a minute."""
    import torch

    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = make()
    model.save_pretrained(folder, max_shard_size="2GB")  # the host holds a shard at a time
    del model
    torch.cuda.empty_cache()


def _word_tokenizer() -> Any:
    """A token for each word of the corpus, and made-up words for the rest, so that any answer reads back."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    spelled = (f"▁{word}" for word in (*manual_words(), *(f"word{number}" for number in range(_VOCABULARY))))
    tokens = itertools.islice(dict.fromkeys(["<end>", "<unknown>", *spelled]), _VOCABULARY)
    tokenizer = Tokenizer(models.WordLevel({token: at for at, token in enumerate(tokens)}, "<unknown>"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>", unk_token="<unknown>")


# name: (its layers, what writes it)
SHAPES: dict[str, tuple[int, Callable[[Path, int], None]]] = {
    "bge-large-shape": (24, _write_bge_large),
    "qwen3-1.7b-shape": (
        28,
        partial(_write_qwen3, hidden_size=2048, intermediate_size=6144, num_attention_heads=16),
    ),
    "qwen3-4b-shape": (
        36,
        partial(_write_qwen3, hidden_size=2560, intermediate_size=9728, num_attention_heads=32),
    ),
}

if __name__ == "__main__":
    print(write_shape(sys.argv[1]))
