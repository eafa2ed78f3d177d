"""Random LoRA adapters, saved by peft, and peft's own answers with them."""

import functools
import shutil
import warnings

import peft
import torch
import transformers

COMMIT = "a" * 40


def _base(model):
    has_encoder = transformers.AutoConfig.from_pretrained(model).is_encoder_decoder
    loader = transformers.AutoModelForSeq2SeqLM if has_encoder else transformers.AutoModelForCausalLM
    return loader.from_pretrained(model, dtype=torch.float32, attn_implementation="eager")


def save_adapter(folder, model, seed=0, strength=0.2, **config):
    """A new adapter adds nothing, so its second matrices are filled with noise."""
    torch.manual_seed(seed)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # peft corrects settings aloud
        adapted = peft.get_peft_model(
            _base(model), peft.LoraConfig(**{"target_modules": "all-linear", **config})
        )
        for name, parameter in adapted.named_parameters():
            if "lora_B" in name:
                parameter.data.normal_(std=strength)
        adapted.save_pretrained(folder)
    return str(folder)


def put_in_hub_cache(cache, hub_id, folder, commit=COMMIT, ref="main"):
    """Lay a folder out as if it had been downloaded."""
    repository = cache / f"models--{hub_id.replace('/', '--')}"
    shutil.copytree(folder, repository / "snapshots" / commit)
    (repository / "refs").mkdir(exist_ok=True)
    (repository / "refs" / ref).write_text(commit)


@functools.lru_cache(maxsize=8)
def _adapted(model, adapter):
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return peft.PeftModel.from_pretrained(_base(model), adapter) if adapter else _base(model)


def peft_logprobs(model, adapter, stream):
    """What the model, with that adapter alone or with none, makes of the tokens that an answer has."""
    with torch.no_grad():
        logits = _adapted(model, adapter)(torch.tensor([stream.prompt_tokens + stream.tokens[:-1]])).logits
    return logits[0, -len(stream.tokens) :].log_softmax(-1)[range(len(stream.tokens)), stream.tokens].tolist()


def peft_tokens(model, adapter, prompt_tokens, max_tokens):
    """What greedy `generate()` gives for one prompt, with that adapter alone or with none."""
    adapted, ids = _adapted(model, adapter), torch.tensor([prompt_tokens])
    output = adapted.generate(
        input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=max_tokens, do_sample=False
    )
    return output[0, 1 if adapted.config.is_encoder_decoder else len(prompt_tokens) :].tolist()
