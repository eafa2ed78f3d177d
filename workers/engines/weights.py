"""Loads a model only if its checkpoint fills it, and nothing that matters is left over.

transformers puts random numbers in place of a missing weight, drops one that has no place, and only logs it.
"""

import contextlib
import itertools
import re
import threading
from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeVar
from unittest import mock

import torch
from torch import Tensor, nn
from transformers.utils.loading_report import LoadStateDictInfo, log_state_dict_report

from busload.workers.engines.locks import LOADING

Model = TypeVar("Model", bound=nn.Module)

# Masks, positions and copies that older code saved beside the weights.
_NOT_LEARNED = re.compile(
    r"(^|\.)(position_ids|token_type_ids|inv_freq|causal_mask|(attn|attention)\.(masked_)?bias"
    r"|version|num_batches_tracked|_float_tensor|_extra_state|_weight)$"
)
# What pre-training leaves behind, whichever architecture the checkpoint claims.
_PRETRAINING_PART = re.compile(
    r"cls|pooler|head|decoder|m?lm_\w+|vocab_\w+|\w*predictions|generator_\w+|sop_classifier|pred_layer"
    r"|embed_out|embeddings_project|final_logits_bias"
)
_QUANTISED = re.compile(r"(weight|input|activation|\b[kv])_scale|\.scales$|SCB|qweight|weight_packed|absmax")

SERVE_ELSEWHERE = "serve it with vLLM or llama.cpp, and give that server's address as --backend-url"


class UnfitModel(Exception):
    """Why a model is refused, and what to do. It follows "cannot load NAME: "."""


def load_checked(
    load: Callable[[], Model], *, spare_heads: bool = False, probe: Callable[[Model], Tensor] | None = None
) -> Model:
    """What `load` returns, with every transformer in it checked, and no weight still mapped from its file.

    With `spare_heads`, weights outside the model's own parts may be left over. With a `probe`, which gives
    some of the model's answers, a whole part may be absent if they do not depend on it, as a pooler often is.
    """
    with LOADING, _taking_reports() as reports:
        model = load()
    for transformer, report in reports:
        _check(transformer, report, spare_heads, may_lack_parts=probe is not None)
    answers = probe(model) if probe else None
    if any(_missing(report) for _, report in reports):
        if answers is None or not answers.isfinite().all():
            raise _lacking([report for _, report in reports])
        for transformer, report in reports:
            _fill_missing(transformer, report, 0.0)
    _detach_from_files(model)
    return model


def _detach_from_files(model: nn.Module) -> None:
    """Whoever writes to a mapped file changes the model. torch can resize only what it allocated itself."""
    for tensor in itertools.chain(model.parameters(), model.buffers()):
        if tensor.is_cpu and not tensor.untyped_storage().resizable():
            tensor.data = tensor.data.clone()


def require_vocabulary(tokenizer: Any) -> None:
    """Without its files, transformers makes a tokenizer of special tokens, to which every word is unknown."""
    specials = set(tokenizer.all_special_ids)
    words = (token for token in range(tokenizer.vocab_size) if token not in specials)
    if len(list(itertools.islice(words, 2))) < 2:  # SentencePiece keeps its space
        raise UnfitModel("its tokenizer's files are missing; save the tokenizer in the same folder")


@contextlib.contextmanager
def _taking_reports() -> Iterator[list[tuple[Any, LoadStateDictInfo]]]:
    """sentence-transformers keeps `from_pretrained`'s report to itself, and an adapter's hides its base's."""
    reports, thread = [], threading.current_thread()

    def take(model: Any, loading_info: LoadStateDictInfo, **others: Any) -> None:
        if threading.current_thread() is not thread:  # a task is loading a model of its own
            log_state_dict_report(model, loading_info=loading_info, **others)
            return
        if loading_info.error_msgs or loading_info.conversion_errors:
            log_state_dict_report(model, loading_info=loading_info, **others)  # which raises
        reports.append((model, loading_info))
        _fill_missing(model, loading_info, torch.nan)  # random weights would give answers that look right

    with (
        mock.patch("transformers.modeling_utils.log_state_dict_report", take),
        mock.patch("transformers.integrations.peft.log_state_dict_report", take),
    ):
        yield reports


def _fill_missing(model: nn.Module, report: LoadStateDictInfo, value: float) -> None:
    for name, weight in model.named_parameters():
        if name in report.missing_keys and weight.is_floating_point():
            weight.data.fill_(value)


def _check(model: Any, report: LoadStateDictInfo, spare_heads: bool, *, may_lack_parts: bool) -> None:
    def part(key: str) -> str:
        return key.removeprefix(f"{model.base_model_prefix}.").partition(".")[0]

    missing = _missing(report)
    filled = {part(name) for name, _ in model.named_parameters(remove_duplicate=False) if name not in missing}
    left_over = [
        key
        for key in _left_over(report)
        if part(key) in filled or not (spare_heads or _PRETRAINING_PART.fullmatch(part(key)))
    ]
    if scales := list(filter(_QUANTISED.search, left_over)):
        raise UnfitModel(f"it is quantised, and {_some(scales)} would be ignored; {SERVE_ELSEWHERE}")
    if report.mismatched_keys:
        key, saved, wanted = min(report.mismatched_keys)
        raise UnfitModel(
            f"{key} has the shape {list(saved)}, and its config.json asks for {list(wanted)}; "
            "use the config.json that was saved with these weights"
        )
    if missing and model.config.is_encoder_decoder and type(model).__name__.endswith("Encoder"):
        raise UnfitModel(
            f"sentence-transformers cannot load a {model.config.model_type}'s encoder alone, "
            "and would give it random weights; use another model"
        )
    if missing and not (may_lack_parts and filled and filled.isdisjoint(map(part, missing))):
        raise _lacking([report])
    if left_over:
        raise UnfitModel(
            f"a {type(model).__name__} has no place for {_some(left_over)}; "
            "use the config.json and the code that these weights were trained with"
        )


def _missing(report: LoadStateDictInfo) -> set[str]:
    return set(itertools.filterfalse(_NOT_LEARNED.search, report.missing_keys))


def _left_over(report: LoadStateDictInfo) -> set[str]:
    return set(itertools.filterfalse(_NOT_LEARNED.search, report.unexpected_keys))


def _lacking(reports: Collection[LoadStateDictInfo]) -> UnfitModel:
    missing = set().union(*map(_missing, reports))
    names = [
        (saved, wanted)
        for saved in sorted(set().union(*map(_left_over, reports)))[:1]
        for wanted in missing
        if saved.endswith(f".{wanted}")
    ]
    advice = "use a checkpoint that was saved whole"
    if names:  # as when a compiled or wrapped model was saved
        saved, wanted = names[0]
        advice = f"save it again without {saved.removesuffix(wanted)!r} in the names of its weights"
    return UnfitModel(f"it has no weights for {_some(missing)}; {advice}")


def _some(keys: Collection[str]) -> str:
    shown = sorted(keys)[:4]
    return ", ".join(shown) + (f" and {len(keys) - len(shown)} more" if len(keys) > len(shown) else "")
