"""What a model was made for, by its own files. Any engine would get some answer out of nearly any model."""

from typing import Literal, NamedTuple

from transformers.models.auto.modeling_auto import (
    MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
)

from busload.workers.engines.snapshot import Snapshot
from busload.workers.engines.weights import UnfitModel

ModelKind = Literal["embed", "rerank", "classify", "generate"]

# By the end of the architecture's name, or the `model_type` that sentence-transformers saved.
_NOT_SERVED = {
    "SparseEncoder": "gives sparse vectors",
    "MultiVectorEncoder": "gives a vector for each token",
    "ColBERT": "gives a vector for each token",
    "ForRetrieval": "gives a vector for each token",
    "ForTokenClassification": "labels each token",
    "ForQuestionAnswering": "finds an answer's place in a text",
    "ForMultipleChoice": "chooses among answers",
    "ForImageClassification": "labels images",
    "ForAudioClassification": "labels sounds",
    "ForCTC": "transcribes speech",
    "WhisperForConditionalGeneration": "transcribes speech",
}
_FAMILIES = {
    "sparse_encoder": "SparseEncoder",
    "multi_vector_encoder": "MultiVectorEncoder",
    "pylate": "ColBERT",
}


class _Purpose(NamedTuple):
    what: str
    kinds: tuple[ModelKind, ...]  # that serve it
    left_to_weights: tuple[ModelKind, ...] = ()  # that may, if its weights turn out to fit


def require_kind(snapshot: Snapshot, kind: ModelKind) -> None:
    """Refuse a model that was made for something else, saying what it is and what serves it."""
    purpose = _purpose(snapshot)
    if purpose and kind not in (*purpose.kinds, *purpose.left_to_weights):
        flags = " or ".join(f"--{kind}" for kind in purpose.kinds)
        advice = f"serve it with {flags}" if flags else "no engine serves those, so run it in a --task"
        raise UnfitModel(f"it is {purpose.what}; {advice}")


def _purpose(snapshot: Snapshot) -> _Purpose | None:
    name = next(iter(snapshot.architectures), "")
    saved_as = _saved_as(snapshot)
    for ending, does in _NOT_SERVED.items():
        if (saved_as or name).endswith(ending):
            return _Purpose(f"a {saved_as or name}, which {does}", ())

    config = snapshot.read("config.json")
    if any(each.endswith("ForSequenceClassification") for each in snapshot.architectures):
        also: tuple[ModelKind, ...] = ("embed",) if saved_as == "SentenceTransformer" else ()
        scores = len(config.get("id2label", ())) or config.get("num_labels", 2)
        if scores == 1:
            return _Purpose(f"a {name}, which gives a score", ("rerank", "classify"), also)
        return _Purpose(f"a {name}, which gives {scores} scores a pair or text", ("classify",), also)
    if saved_as == "SentenceTransformer":
        return _Purpose("an embedding model, with no trained classifier", ("embed",))
    if saved_as == "CrossEncoder":
        return _Purpose("a CrossEncoder, not a sequence classifier", ("rerank",), ("generate",))
    if name.endswith("ForCausalLM"):  # some embed with their last token, and some rerank with "yes" and "no"
        return _Purpose(f"a {name}, not a sequence classifier", ("generate",), ("embed", "rerank"))
    if name.endswith(("LMHeadModel", "ForConditionalGeneration")) and not _is_encoder(config):
        return _Purpose(f"a {name}, with no trained classifier", ("generate",), ("embed",))
    if name:
        maybe: tuple[ModelKind, ...] = () if _is_encoder(config) else ("generate",)
        return _Purpose(f"a {name}, with no trained classifier", ("embed",), maybe)
    if _is_encoder(config):
        return _Purpose(f"a {config['model_type']} encoder", ("embed",), ("rerank", "classify"))
    return None


def _saved_as(snapshot: Snapshot) -> str:
    """The class that saved it, if sentence-transformers did. Older releases do not say."""
    if not snapshot.modules:
        return ""
    stated: str = snapshot.read("config_sentence_transformers.json").get("model_type", "SentenceTransformer")
    packages = {name for module in snapshot.modules for name in module["type"].split(".")}
    return next((family for package, family in _FAMILIES.items() if package in packages), stated)


def _is_encoder(config: dict[str, object]) -> bool:
    has_decoder = config.get("model_type") in MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
    return config.get("model_type") in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not (
        has_decoder or config.get("is_decoder")
    )
