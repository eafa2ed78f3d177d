"""Finding an adapter's layers in a model, which may have had other names for them when it was trained.

A model that also sees images nests its language model in another way for each class that loads it.
"""

import re

from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

_NESTING = re.compile(r"^((model|language_model|text_model)\.)+")
_NOT_FOR_TEXT = re.compile(r"[^.]*(vision|visual|image|vqmodel|audio|speech|multi_modal|mtp)")


class LayerNames:
    def __init__(self, model: nn.Module) -> None:
        self._own = {name for name, _ in model.named_modules(remove_duplicate=False)}
        self._by_bare_name = {_bare(name): name for name in self._own}
        changes = get_model_conversion_mapping(model)  # type: ignore[arg-type]
        self._renamings = [change for change in changes if isinstance(change, WeightRenaming)]

    def find(self, saved: str) -> str | None:
        """The model's name for a layer that an adapter calls `saved`."""
        if saved in self._own:
            return saved
        renamed, _ = rename_source_key(f"{saved}.weight", self._renamings, [])
        names = (self._by_bare_name.get(_bare(name)) for name in (saved, renamed.removesuffix(".weight")))
        return next(filter(None, names), None)


def reads_text(layer: str) -> bool:
    """No other layer has any part in an answer."""
    return not _NOT_FOR_TEXT.match(_bare(layer))


def _bare(layer: str) -> str:
    return _NESTING.sub("", layer)
