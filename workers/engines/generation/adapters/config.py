"""PEFT's adapter_config.json: which layers a LoRA changes and how much, and what we do not serve."""

import json
import re
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError, field_validator

CONFIG_FILE = "adapter_config.json"

_UNSUPPORTED = {
    "use_dora": "DoRA",
    "modules_to_save": "whole layers of its own",
    "bias": "trained biases",
    "lora_bias": "trained biases",
    "trainable_token_indices": "trained tokens",
    "target_parameters": "LoRA on bare parameters",
    "layer_replication": "replicated layers",
    "alora_invocation_tokens": "activated LoRA",
}
# PEFT turns on each of its other variants with a setting of this shape. Some only steer the training.
_VARIANT = re.compile(r"use_.*|.*_config")
_PLAIN = {"use_rslora", "eva_config", "loftq_config", "corda_config", "lora_ga_config", "runtime_config"}
# The other starts, such as PiSSA's, rewrite the base's weights, and the adapter is right only on those.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_TASKS = (None, "CAUSAL_LM", "SEQ_2_SEQ_LM")
MERGE_IT = "merge it into its base with PEFT's merge_and_unload(), and serve that"

Value = TypeVar("Value")


class BadAdapter(Exception):
    """An adapter cannot be served. The message goes on from "cannot load NAME: "."""


class LoraConfig(BaseModel):
    """`fan_in_fan_out` is not here: it describes the base's layers, and never changes the adapter's."""

    model_config = ConfigDict(frozen=True, extra="ignore", allow_inf_nan=False)

    base: str | None = Field(None, alias="base_model_name_or_path")
    revision: str | None = None  # the base's
    r: PositiveInt = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[re.Pattern[str], PositiveInt] | None = None
    alpha_pattern: dict[re.Pattern[str], float] | None = None
    target_modules: list[str] | re.Pattern[str] | None = None
    exclude_modules: list[str] | re.Pattern[str] | None = None
    layers_to_transform: list[int] | int | None = None
    layers_pattern: list[re.Pattern[str]] | re.Pattern[str] | None = None

    @field_validator("revision")
    @classmethod
    def _of_one_commit(cls, revision: str | None) -> str | None:
        """A default branch moves, and Unsloth once wrote its own name here."""
        return None if revision in ("main", "unsloth") else revision

    @classmethod
    def read(cls, path: Path) -> "LoraConfig":
        try:
            fields = json.loads(path.read_bytes())
        except ValueError as error:
            raise BadAdapter(f"its {CONFIG_FILE} is not JSON ({error})") from None
        if not isinstance(fields, dict):
            raise BadAdapter(f"its {CONFIG_FILE} is not a JSON object")
        _refuse_unsupported(fields)
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            first = error.errors()[0]
            raise BadAdapter(f"its {CONFIG_FILE} has a bad {first['loc'][0]}: {first['msg']}") from None

    def rank(self, layer: str) -> int:
        return _by_pattern(self.rank_pattern, layer, self.r)

    def scale(self, layer: str) -> float:
        alpha = _by_pattern(self.alpha_pattern, layer, self.lora_alpha)
        return float(alpha / self.rank(layer) ** (0.5 if self.use_rslora else 1))

    def targets(self, layer: str) -> bool | None:
        """Whether it changes a layer; None if it leaves the choice to PEFT, so that only its weights tell."""
        targets = self.target_modules
        if _matches(self.exclude_modules, layer):
            return False
        if isinstance(targets, list):
            return layer in targets or (_matches(targets, layer) and self._is_in_a_chosen_block(layer))
        return None if not targets or targets.pattern.lower() == "all-linear" else _matches(targets, layer)

    def _is_in_a_chosen_block(self, layer: str) -> bool:
        if not (chosen := _listed(self.layers_to_transform)):
            return True
        for stack in [each.pattern for each in _listed(self.layers_pattern) if each.pattern] or [r"[^.]+"]:
            if found := re.search(rf"(?:^|\.){stack}\.(?P<block>\d+)\.", layer):
                return int(found["block"]) in chosen
        return False


def _refuse_unsupported(fields: dict[str, Any]) -> None:
    if (method := fields.get("peft_type")) != "LORA":
        raise BadAdapter(f"its peft_type is {method}, and only LORA is supported")
    if (task := fields.get("task_type")) not in _TASKS:
        raise BadAdapter(f"its task_type is {task}, so it was not made to generate text")
    if (start := fields.get("init_lora_weights", True)) not in _PLAIN_STARTS:
        raise BadAdapter(
            f"its init_lora_weights is {start}, which may have changed the base's weights; save it as a "
            f"plain LoRA with PEFT's path_initial_model_for_weight_conversion, or {MERGE_IT}"
        )
    for name, value in fields.items():
        is_unsupported = name in _UNSUPPORTED or (_VARIANT.fullmatch(name) and name not in _PLAIN)
        if is_unsupported and value and value != "none":
            what = _UNSUPPORTED.get(name, "a variant of LoRA")
            raise BadAdapter(f"it uses {what} ({name}), which is not supported; {MERGE_IT}")


def _matches(choice: list[str] | re.Pattern[str] | None, layer: str) -> bool:
    """A list holds endings of layers' names, and a string is a pattern for a whole name."""
    if isinstance(choice, re.Pattern):
        return bool(choice.fullmatch(layer))
    return any(f".{layer}".endswith(f".{ending}") for ending in choice or ())


def _by_pattern(values: dict[re.Pattern[str], Value] | None, layer: str, usual: Value) -> Value:
    found = (v for key, v in (values or {}).items() if re.search(rf"(?:^|\.)(?:{key.pattern})$", layer))
    return next(found, usual)


def _listed(value: list[Value] | Value | None) -> list[Value]:
    return value if isinstance(value, list) else [] if value is None else [value]
