"""A language model's tokenizer and limits, and a way to load its weights."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from busload.errors import ConfigurationError, ModelLoadError
from busload.workers.engines.generation.adapters.adapter import Adapter, find_file, is_adapter
from busload.workers.engines.generation.chat.format import ChatFormat
from busload.workers.engines.hardware.devices import dtype_name, pick_device, pick_dtype
from busload.workers.engines.loading import failure_reason, pinned, weights_revision
from busload.workers.engines.protocol import EngineInfo, EngineOptions, fingerprint

log = logging.getLogger(__name__)

_CONTEXT_NAMES = ("max_position_embeddings", "n_positions", "max_seq_len")
_UNSTATED_CONTEXT = 2048
_LONGEST_CONTEXT = 2**24  # a tokenizer with no limit reports a huge one


@dataclass(frozen=True)
class ModelCheckpoint:
    options: EngineOptions
    config: Any
    tokenizer: Any
    chat: ChatFormat
    device: torch.device
    dtype: torch.dtype
    context: int
    vocabulary: int
    end_tokens: frozenset[int]
    fingerprint: str
    adapters: Sequence[Adapter] = ()
    adapter_fingerprints: Mapping[str, str] = field(default_factory=dict)

    @property
    def is_an_adapter(self) -> bool:
        """Whether the model that was asked for is itself one. `options` then load its base."""
        return any(not adapter.name for adapter in self.adapters)

    @property
    def is_int8(self) -> bool:
        """If so, `dtype` is float32: that of the stock model, and of all but the weights' products."""
        return self.options.dtype == "int8"

    @property
    def has_encoder(self) -> bool:
        return bool(self.config.is_encoder_decoder)

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, verbose=False))

    def decode(self, tokens: list[int]) -> str:
        # The clean-up would take back spaces that were already streamed.
        text = self.tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return str(text)

    def spell(self, token: int) -> str:
        return str(self.tokenizer.decode([token], clean_up_tokenization_spaces=False))

    def load_model(self) -> Any:
        """The stock model, afresh."""
        return _load_model(self.options, self.config, self.device, self.dtype)

    def info(self, path: str, max_batch_size: int, max_batch_tokens: int, precision: str = "") -> EngineInfo:
        return EngineInfo(
            fingerprint=self.fingerprint,
            max_batch_size=max_batch_size,
            max_batch_tokens=max_batch_tokens,
            description=f"{path}, {precision or dtype_name(self.dtype)}, {self.device}",
            device=str(self.device),
            max_tokens=self.context,
            adapters=self.adapter_fingerprints,
        )


def open_checkpoint(options: EngineOptions) -> tuple[ModelCheckpoint, Any]:
    """The checkpoint, and its stock model."""
    if options.dtype == "int8" and (options.adapters or is_adapter(options)):
        raise ConfigurationError(
            "adapters do not run in int8; drop --dtype int8, or serve a copy of the base with one merged in"
        )
    if is_adapter(options):
        return _open_on_its_base(Adapter.open("", options))
    # Before the base, which may take minutes.
    adapters = [Adapter.open(name, EngineOptions(source)) for name, source in options.adapters.items()]
    for adapter in adapters:
        adapter.check_base(options)
    checkpoint, model = _open_base(options, options)
    fingerprints = {each.name: each.fingerprint(checkpoint.fingerprint, model) for each in adapters}
    for adapter in adapters:
        _warn_of_another_template(adapter, checkpoint)
    return replace(checkpoint, adapters=adapters, adapter_fingerprints=fingerprints), model


def _open_on_its_base(adapter: Adapter) -> tuple[ModelCheckpoint, Any]:
    """With no other adapter to share prompts with, it may have a tokenizer and a chat template of its own."""
    base = adapter.base_options()
    has_tokenizer = find_file(adapter.source, "tokenizer_config.json")
    try:
        checkpoint, model = _open_base(base, adapter.source if has_tokenizer else base)
    except OSError as error:
        raise ModelLoadError(
            f"cannot load {base.model}, the base of the adapter {adapter.source.model}: "
            f"{failure_reason(error, base)}; or {adapter.how_to_serve}"
        ) from error
    own = adapter.fingerprint(checkpoint.fingerprint, model)
    if has_tokenizer:
        own = fingerprint(adapter=own, template=checkpoint.tokenizer.chat_template)
    return replace(checkpoint, adapters=[adapter], fingerprint=own), model


def _warn_of_another_template(adapter: Adapter, checkpoint: ModelCheckpoint) -> None:
    template = find_file(adapter.source, "chat_template.jinja")
    if template and template.read_text(errors="replace") != checkpoint.tokenizer.chat_template:
        message = "the adapter %s gets the base's chat template; for its own, serve it with --generate %s"
        log.warning(message, adapter.name, adapter.source.model)


def _open_base(options: EngineOptions, tokenizer_source: EngineOptions) -> tuple[ModelCheckpoint, Any]:
    device = pick_device(options.device, options.dtype)
    dtype = pick_dtype(options.dtype, device)
    config = transformers.AutoConfig.from_pretrained(options.model, **_source(options))
    has_decoder = config.is_encoder_decoder or getattr(config, "is_decoder", False)
    if config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not has_decoder:
        raise ModelLoadError(
            f"cannot load {options.model}: a {config.model_type} encoder does not generate text; "
            "serve it with --embed or --rerank"
        )
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        tokenizer_source.model, **_source(tokenizer_source)
    )
    model = _load_model(options, config, device, dtype)
    ends = model.generation_config.eos_token_id
    ends = tokenizer.eos_token_id if ends is None else ends
    end_tokens = frozenset([ends] if isinstance(ends, int) else ends or ())
    context = _context(config.get_text_config(), tokenizer)
    weights = weights_revision(options)
    checkpoint = ModelCheckpoint(
        options=pinned(options, weights),
        config=config,
        tokenizer=tokenizer,
        chat=ChatFormat(tokenizer, config, end_tokens),
        device=device,
        dtype=dtype,
        context=context,
        vocabulary=model.get_input_embeddings().weight.shape[0],
        end_tokens=end_tokens,
        fingerprint=fingerprint(weights=weights, context=context),
    )
    # The first call resets the tokenizer's padding and truncation, which is unsafe once two threads use it.
    checkpoint.encode("warm")
    return checkpoint, model


def _source(options: EngineOptions) -> dict[str, Any]:
    return {"revision": options.revision, "trust_remote_code": options.trust_remote_code}


def _load_model(options: EngineOptions, config: Any, device: torch.device, dtype: torch.dtype) -> Any:
    loader: Any = (
        transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    )
    # The fused kernel ignores a cap on attention scores.
    capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    model, report = loader.from_pretrained(
        options.model,
        dtype=dtype,
        # Each weight goes from the file to the GPU, so the host never holds the model.
        device_map=None if device.type == "cpu" else device,
        # Told of a GPU, transformers would fetch kernels from the hub, to run in place of its layers.
        use_kernels=False,
        attn_implementation="eager" if capped else None,
        output_loading_info=True,
        **_source(options),
    )
    if missing := sorted(report["missing_keys"]):
        # transformers would fill them with random numbers, and the answers would be noise.
        raise ModelLoadError(
            f"cannot load {options.model} as a language model: it has no weights for {missing[0]}"
        )
    return model.to(device).eval().requires_grad_(False)


def _context(config: Any, tokenizer: Any) -> int:
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        # Past this length transformers changes the rotation of every sequence in the batch.
        return int(rope.get("original_max_position_embeddings") or config.original_max_position_embeddings)
    stated = [getattr(config, name, None) for name in _CONTEXT_NAMES]
    lengths = (length for length in (*stated, tokenizer.model_max_length) if isinstance(length, int))
    return next((length for length in lengths if 0 < length <= _LONGEST_CONTEXT), _UNSTATED_CONTEXT)
