"""Whether the base that an adapter names is the one that is served."""

import re
from dataclasses import replace
from pathlib import Path

from busload.workers.engines.protocol import EngineOptions
from busload.workers.engines.snapshot import Snapshot, weights_revision

HUB_ID = re.compile(r"[\w-][\w.-]*(/[\w.-]+)?")
_IN_THE_CACHE = re.compile(r"/models--(?P<id>[^/]+)/snapshots/(?P<commit>[^/]+)")
# QLoRA trains on a quantised copy of the base, and its adapter is served on the original.
_QUANTISED = re.compile(r"(-unsloth)?-bnb-[48]bit$", re.IGNORECASE)
_MIRRORS_DIFFER = re.compile(r"^meta-|-(hf|bf16)$")


def is_same_model(stated: str, base: EngineOptions) -> bool | None:
    """None if there is no telling, since a folder may have any name."""
    if Path(stated).is_dir() and Path(base.model).is_dir():
        is_one_folder = Path(stated).samefile(base.model)
        return is_one_folder or weights_revision(replace(base, model=stated)) == weights_revision(base)
    theirs, ours = _hub_id(stated), _hub_id(base.model)
    if _name(theirs or stated) == _name(ours or base.model):
        return True
    return False if theirs and ours else None


def other_commit(stated: str, revision: str, base: EngineOptions) -> str | None:
    """The commit that is served, if it is not that revision. A mirror's or a folder's history is unknown."""
    served = _hub_id(base.model)
    if not served or served.casefold() != (_hub_id(stated) or "").casefold():
        return None
    cached = _IN_THE_CACHE.search(base.model)
    commit = cached["commit"] if cached else weights_revision(base)
    try:
        is_same = commit.startswith(revision) or commit == weights_revision(EngineOptions(served, revision))
    except OSError:  # the revision is gone, or is not in the cache
        is_same = False
    return None if is_same else commit


def unquantised(base: EngineOptions) -> EngineOptions:
    """Unsloth publishes each original beside its copy for bitsandbytes, under the shorter name."""
    original = _QUANTISED.sub("", base.model)
    is_quantised = original != base.model and "quantization_config" in Snapshot(base).read("config.json")
    return replace(base, model=original, revision=None) if is_quantised else base


def _hub_id(model: str) -> str | None:
    if cached := _IN_THE_CACHE.search(model):
        return cached["id"].replace("--", "/")
    return model if HUB_ID.fullmatch(model) and not Path(model).is_dir() else None


def _name(model: str) -> str:
    """Without the owner, since mirrors keep a model's name."""
    return _MIRRORS_DIFFER.sub("", _QUANTISED.sub("", Path(model).name).casefold())
