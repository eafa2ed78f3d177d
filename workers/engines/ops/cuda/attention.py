"""A layer's attention: what its kernels are launched with."""

from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2
from triton.language.target_info import cuda_capability_geq

from busload.workers.engines.ops.cuda import flash
from busload.workers.engines.ops.cuda.plan import TILE, Planner, StepPlan
from busload.workers.engines.ops.cuda.rope import rotate_and_store
from busload.workers.engines.ops.cuda.rows import summed
from busload.workers.engines.ops.interface import AttentionSpec, Rows

_UNBOUNDED = 2**30  # places. A position can be added to it in int32
_LEAST_BLOCK = 16  # that a matrix instruction takes
_SUMS_PER_WARP = 4096  # which then fill half of its registers
_STORED_PER_PROGRAM = 2048  # numbers: for each thread, 16 bytes from either half of a head


class TritonAttention:
    def __init__(self, spec: AttentionSpec, planner: Planner) -> None:
        if spec.heads % spec.kv_heads or (spec.rope is not None and spec.rope.shape[1] != spec.key_size):
            raise ValueError("attention's heads or its rope do not fit its keys")
        planner.add_layer(spec)
        self._spec, self._planner = spec, planner
        self._rope = None if spec.rope is None else spec.rope.contiguous()
        self._bias, self._sinks = _floats(spec.bias), _floats(spec.sinks)
        self._gains = [_floats(norm.gain.expand(spec.key_size)) for norm in spec.head_norms or ()]

    def store(self, given: Rows, plan: StepPlan) -> Tensor:
        spec, rows = self._spec, summed(given).contiguous()
        changes_heads = self._rope is not None or bool(self._gains)
        if not (changes_heads or plan.cache):
            return rows
        block = _padded_size(max(spec.key_size, spec.value_size))
        part = _STORED_PER_PROGRAM // block
        query_programs = cdiv(len(rows) * spec.heads, part) if changes_heads else 0
        key_programs = cdiv(len(rows) * spec.kv_heads, part)
        rotate_and_store[(query_programs + key_programs * (2 if plan.cache else 1),)](
            rows,
            plan.positions,
            plan.slots,
            *(self._states(rows, plan) if plan.cache else (None, None)),
            self._rope,
            *(self._gains or (None, None)),
            float(spec.head_norms[0].epsilon) if spec.head_norms else None,
            len(rows),
            query_programs,
            key_programs,
            STRIDE=rows.shape[1],
            HEADS=spec.heads,
            KV_HEADS=spec.kv_heads,
            KEY_SIZE=spec.key_size,
            VALUE_SIZE=spec.value_size,
            PART=part,
            HALF_BLOCK=block // 2,
        )
        return rows

    def attend(self, given: Rows, plan: StepPlan) -> Tensor:
        spec, rows = self._spec, summed(given).contiguous()
        keys, values = self._states(rows, plan)
        output = rows.new_empty(len(rows), spec.heads * spec.value_size)
        group = spec.heads // spec.kv_heads
        tile = max(TILE, next_power_of_2(group))
        key_block, value_block = _padded_size(spec.key_size), _padded_size(spec.value_size)
        shapes: dict[str, Any] = {
            "KV_HEADS": spec.kv_heads,
            "GROUP": group,
            "VALUE_SIZE": spec.value_size,
            "VALUE_BLOCK": value_block,
            "TILE": tile,
        }
        partials = log_weights = None
        split = min(len(plan.items), self._planner.most_split_items)
        if plan.cache:
            partials = rows.new_empty(split, spec.kv_heads, tile, spec.value_size, dtype=torch.float32)
            log_weights = partials.new_empty(partials.shape[:-1])
        behind = min(spec.window - 1, _UNBOUNDED) if spec.window else _UNBOUNDED
        flash.attend[(len(plan.items) * spec.kv_heads,)](
            rows,
            keys,
            values,
            output,
            plan.items,
            plan.block_table,
            partials,
            log_weights,
            self._bias,
            self._sinks,
            scale=float(spec.scale),
            cap=float(spec.cap) if spec.cap else None,
            behind=behind,
            ahead=0 if spec.causal else behind,
            reach=0 if self._bias is None else self._bias.shape[1] // 2,
            QUERY_STRIDE=rows.shape[1],
            KEY_STRIDE=keys.stride(0),
            VALUE_STRIDE=values.stride(0),
            KEY_SIZE=spec.key_size,
            KEY_BLOCK=key_block,
            PAGE=plan.cache.block_size if plan.cache else None,
            STEP=_keys_per_step(max(key_block, value_block)),
            num_warps=max(4, tile * value_block // _SUMS_PER_WARP),
            **shapes,
        )
        if plan.cache:
            flash.merge[spec.heads, split](output, plan.items, partials, log_weights, **shapes)
        return output

    def _states(self, rows: Tensor, plan: StepPlan) -> tuple[Tensor, Tensor]:
        """The keys and the values, by slot or else by row."""
        if plan.cache:
            return plan.cache.keys[self._spec.layer], plan.cache.values[self._spec.layer]
        _, keys, values = rows.split(list(self._spec.widths), dim=1)
        return keys, values


def _padded_size(size: int) -> int:
    return max(_LEAST_BLOCK, int(next_power_of_2(size)))


def _keys_per_step(block: int) -> int:
    """With heads of 128, two programs then fit in the shared memory of an A100 or H100."""
    numbers = 8192 if cuda_capability_geq(9) else 4096
    return min(max(numbers // block, _LEAST_BLOCK), 64)


def _floats(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.detach().float().contiguous()
