"""A language model's tokenizer and limits, and a way to load its weights."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

from busload.errors import ModelLoadError
from busload.workers.engines.generation.adapters.adapter import Adapter, is_adapter
from busload.workers.engines.generation.adapters.bases import unquantised
from busload.workers.engines.generation.adapters.tokenizer import adapters_tokenizer, tokenizer_key
from busload.workers.engines.generation.chat.format import ChatFormat
from busload.workers.engines.hardware.devices import dtype_name, pick_device, pick_dtype
from busload.workers.engines.loading import failure_reason
from busload.workers.engines.ops.interface import NO_ADAPTER
from busload.workers.engines.protocol import EngineInfo, EngineOptions, fingerprint
from busload.workers.engines.purpose import require_kind
from busload.workers.engines.snapshot import Snapshot, find_file
from busload.workers.engines.weights import SERVE_ELSEWHERE, UnfitModel, require_vocabulary

_CONTEXT_NAMES = ("max_position_embeddings", "n_positions", "max_seq_len")
_UNSTATED_CONTEXT = 2048
_LONGEST_CONTEXT = 2**24  # a tokenizer with no limit reports a huge one


@dataclass(frozen=True)
class ModelCheckpoint:
    options: EngineOptions
    snapshot: Snapshot
    config: Any
    tokenizer: Any
    chat: ChatFormat
    device: torch.device
    dtype: torch.dtype
    context: int
    vocabulary: int
    banned_tokens: frozenset[int]
    start_tokens: Sequence[int]  # between an encoder's prompt and the answer
    fingerprint: str
    revision: str | None  # the commit of the model that was asked for, if it came from the hub
    adapters: Sequence[Adapter] = ()
    adapter_fingerprints: Mapping[str, str] = field(default_factory=dict)
    # For each adapter that has a tokenizer or a chat template of its own, the checkpoint with those.
    adapter_views: Mapping[str, "ModelCheckpoint"] = field(default_factory=dict)

    def for_adapter(self, name: str) -> "ModelCheckpoint":
        return self.adapter_views.get(name, self)

    def adapter_numbers(self, names: Iterable[str]) -> NDArray[np.int64] | None:
        """Their places in `adapters`, or None if no name is an adapter's. "" may be one's."""
        numbers = [self._numbers.get(name, NO_ADAPTER) for name in names] if self.adapters else []
        return np.array(numbers) if max(numbers, default=NO_ADAPTER) != NO_ADAPTER else None

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {adapter.name: number for number, adapter in enumerate(self.adapters)}

    @property
    def end_tokens(self) -> frozenset[int]:
        return self.chat.end_tokens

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
        return self._decode(tokens)

    @cached_property
    def _decode(self) -> Callable[[list[int]], str]:
        """Most tokenizers only pass the call on to a backend, which takes a tenth of their time."""
        own, plain = type(self.tokenizer), transformers.TokenizersBackend
        if all(getattr(own, name, None) is getattr(plain, name) for name in ("decode", "_decode")):
            return partial(self.tokenizer.backend_tokenizer.decode, skip_special_tokens=True)
        # The clean-up would take back spaces that were already streamed.
        return partial(self.tokenizer.decode, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def spell(self, token: int) -> str:
        return str(self.tokenizer.decode([token], clean_up_tokenization_spaces=False))

    def load_model(self) -> Any:
        """The stock model, afresh."""
        return _load_model(self.snapshot, self.config, self.device, self.dtype)

    def info(
        self, path: str, max_batch_size: int, max_batch_tokens: int, dtype: torch.dtype | None = None
    ) -> EngineInfo:
        return EngineInfo(
            fingerprint=self.fingerprint,
            max_batch_size=max_batch_size,
            max_batch_tokens=max_batch_tokens,
            description=f"{path}, {dtype_name(dtype or self.dtype)}, {self.device}",
            device=str(self.device),
            revision=self.revision,
            max_tokens=self.context,
            adapters=self.adapter_fingerprints,
        )


def open_checkpoint(options: EngineOptions) -> tuple[ModelCheckpoint, Any]:
    """The checkpoint, and its stock model."""
    if is_adapter(options):
        return _open_on_its_base(Adapter.open("", options))
    # Before the base, which may take minutes.
    adapters = [
        Adapter.open(name, EngineOptions(source, trust_remote_code=options.trust_remote_code))
        for name, source in options.adapters.items()
    ]
    for adapter in adapters:
        adapter.check_base(options)
    base, model = _open_base(options)
    return _with_adapters(base, adapters, model) if adapters else base, model


def _with_adapters(base: ModelCheckpoint, adapters: list[Adapter], model: Any) -> ModelCheckpoint:
    fingerprints, adapter_views = {}, {}
    by_tokenizer = {tokenizer_key(base.tokenizer): base}
    for adapter in adapters:
        own = adapter.fingerprint(base.fingerprint, model)
        tokenizer, template = adapters_tokenizer(adapter, base.tokenizer)
        if (key := tokenizer_key(tokenizer)) not in by_tokenizer:
            by_tokenizer[key] = _with_tokenizer(base, tokenizer, model)
        if by_tokenizer[key] is not base:
            adapter_views[adapter.name] = by_tokenizer[key]
            own = fingerprint(adapter=own, template=template)
        fingerprints[adapter.name] = own
    return replace(base, adapters=adapters, adapter_fingerprints=fingerprints, adapter_views=adapter_views)


def _open_on_its_base(adapter: Adapter) -> tuple[ModelCheckpoint, Any]:
    options = adapter.base_options()
    try:
        base, model = _open_base(options := unquantised(options))
    except (OSError, UnfitModel) as error:
        raise ModelLoadError(
            f"cannot load {options.model}, the base of the adapter {adapter.source.model}: "
            f"{failure_reason(error, options)}; or {adapter.how_to_serve}"
        ) from error
    own = adapter.fingerprint(base.fingerprint, model)
    tokenizer, template = adapters_tokenizer(adapter, base.tokenizer)
    if template or find_file(adapter.source, "tokenizer_config.json"):
        base, own = _with_tokenizer(base, tokenizer, model), fingerprint(adapter=own, template=template)
    return replace(base, adapters=[adapter], fingerprint=own, revision=adapter.source.revision), model


def _open_base(options: EngineOptions) -> tuple[ModelCheckpoint, Any]:
    device = pick_device(options.device, options.dtype)
    dtype = pick_dtype(options.dtype, device)
    snapshot = Snapshot(options)
    require_kind(snapshot, "generate")
    options = snapshot.options
    if not snapshot.commit and snapshot.read("adapter_config.json"):
        raise UnfitModel(
            "it holds both a whole model and an adapter; if that is merged in, delete adapter_config.json, "
            "and if not, move the adapter's files to a folder of their own and pass it as an --adapter"
        )
    config = transformers.AutoConfig.from_pretrained(options.model, **_source(options))
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model, **_source(options))
    require_vocabulary(tokenizer)
    model = _load_model(snapshot, config, device, dtype)
    context = _context(config.get_text_config(), tokenizer)
    chat = _chat_format(tokenizer, config, model)
    checkpoint = ModelCheckpoint(
        options=options,
        snapshot=snapshot,
        config=config,
        tokenizer=tokenizer,
        chat=chat,
        device=device,
        dtype=dtype,
        context=context,
        vocabulary=model.get_input_embeddings().weight.shape[0],
        banned_tokens=_banned_tokens(model.generation_config) - chat.end_tokens,
        start_tokens=[model.generation_config.decoder_start_token_id] if config.is_encoder_decoder else [],
        fingerprint=fingerprint(weights=snapshot.weights, context=context),
        revision=snapshot.commit,
    )
    return checkpoint, model


def _with_tokenizer(base: ModelCheckpoint, tokenizer: Any, model: Any) -> ModelCheckpoint:
    return replace(base, tokenizer=tokenizer, chat=_chat_format(tokenizer, base.config, model))


def _chat_format(tokenizer: Any, config: Any, model: Any) -> ChatFormat:
    # The first call resets the tokenizer's padding and truncation, which is unsafe once two threads use it.
    tokenizer.encode("warm")
    stated = model.generation_config.eos_token_id
    # A fine-tune often keeps its base's configs, and names its own end token only in its tokenizer.
    ends = [*(stated if isinstance(stated, list) else [stated]), tokenizer.eos_token_id]
    return ChatFormat(tokenizer, config, [token for token in ends if token is not None])


def _source(options: EngineOptions) -> dict[str, Any]:
    return {"revision": options.revision, "trust_remote_code": options.trust_remote_code}


def _load_model(snapshot: Snapshot, config: Any, device: torch.device, dtype: torch.dtype) -> Any:
    # The fused kernel ignores a cap on attention scores.
    capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    load = partial(
        _loader(config).from_pretrained,
        snapshot.options.model,
        dtype=dtype,
        # Each weight goes from the file to the GPU, so the host never holds the model.
        device_map=None if device.type == "cpu" else device,
        # Told of a GPU, transformers would fetch kernels from the hub, to run in place of its layers.
        use_kernels=False,
        attn_implementation="eager" if capped else None,
        # Where peft is installed, transformers would load an adapter that a merged model's repository kept.
        adapter_kwargs={"subfolder": "nowhere"},
        **_source(snapshot.options),
    )
    return snapshot.load(load).to(device).eval().requires_grad_(False)


def _loader(config: Any) -> Any:
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    # transformers lists the decoders that also hear among its encoder-decoders.
    is_seq2seq = type(config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
    if not (is_causal or is_seq2seq or hasattr(config, "auto_map")):
        raise UnfitModel(
            f"transformers cannot load a {config.model_type} as a language model; {SERVE_ELSEWHERE}"
        )
    if config.is_encoder_decoder or (is_seq2seq and not is_causal):
        return transformers.AutoModelForSeq2SeqLM
    return transformers.AutoModelForCausalLM


def _banned_tokens(settings: Any) -> frozenset[int]:
    """Those that the model's makers forbid it to write, such as padding, or the stand-in for an image."""
    words = settings.bad_words_ids or ()
    return frozenset([*(settings.suppress_tokens or ()), *(word[0] for word in words if len(word) == 1)])


def _context(config: Any, tokenizer: Any) -> int:
    ropes = getattr(config, "rope_parameters", None) or {}
    for rope in (ropes, *ropes.values()):  # each type of layer may have its own
        if isinstance(rope, dict) and rope.get("rope_type") == "longrope":
            # Past this length transformers changes the rotation of every sequence in the batch.
            return int(
                rope.get("original_max_position_embeddings") or config.original_max_position_embeddings
            )
    stated = [getattr(config, name, None) for name in _CONTEXT_NAMES]
    lengths = (length for length in (*stated, tokenizer.model_max_length) if isinstance(length, int))
    return next((length for length in lengths if 0 < length <= _LONGEST_CONTEXT), _UNSTATED_CONTEXT)
