"""The matrix product that every linear layer and adapter comes down to.

A panel is the weights of `LANES` outputs, as one vector for each 32 bits of a row of inputs. So it is read
once, from end to end, and each sum is added up in the same order however many rows there are.
"""

from torch import Tensor
from torch.nn.functional import pad

from busload.workers.engines.ops.cpu.compiler import kernel
from busload.workers.engines.ops.cpu.memory import ceil_div
from busload.workers.engines.ops.cpu.native import Pointer, per_line
from busload.workers.engines.ops.cpu.simd import Tile, add_products, load, prefetch, store_tile, zeros
from busload.workers.engines.ops.cpu.target import LANES, TALL

SHORT = 4
_lone_tile, short_tile, tall_tile = zeros(1), zeros(SHORT), zeros(TALL)
_AHEAD = 32 * LANES


def in_panels(weight: Tensor, per_lane: int = 1) -> Tensor:
    """From (..., outputs, inputs) to (..., panels, depth, LANES, per_lane), padded with zeros."""
    padding = 0, -weight.shape[-1] % per_lane, 0, -weight.shape[-2] % LANES
    padded = pad(weight, padding) if any(padding) else weight  # it would copy them even so
    return padded.unflatten(-2, (-1, LANES)).unflatten(-1, (-1, per_lane)).transpose(-3, -2)


@kernel
def multiply(
    sums: Pointer, sums_stride: int, inputs: Pointer, stride: int, rows: int, panel: Pointer, depth: int
) -> None:
    """Writes a vector of sums for each row of inputs."""
    tiles = ceil_div(rows, TALL)
    # Memory must never stand idle. Each of several tiles fetches its share of the next panel.
    pace = ceil_div(LANES, tiles)
    for tile in range(tiles):
        first, count = tile * TALL, min(TALL, rows - tile * TALL)
        ahead = panel + (_AHEAD if tiles == 1 else depth * (LANES + tile * pace))
        place = sums + first * sums_stride
        operands = inputs + first * stride, stride, count, panel, depth, ahead, pace
        if count > SHORT:
            store_tile(place, sums_stride, count, _product(tall_tile(), operands))
        elif count > 1:
            store_tile(place, sums_stride, count, _product(short_tile(), operands))
        else:
            store_tile(place, sums_stride, count, _product(_lone_tile(), operands))


@kernel
def _product(tile: Tile, operands: tuple[Pointer, int, int, Pointer, int, Pointer, int]) -> Tile:
    inputs, stride, count, panel, depth, ahead, pace = operands
    for k in range(0, depth - 1, 2):
        for line in range(0, 2 * LANES, per_line(panel)):
            prefetch(ahead + (k * pace + line))
        tile = add_products(tile, inputs, stride, count, k, load(panel + k * LANES))
        tile = add_products(tile, inputs, stride, count, k + 1, load(panel + (k + 1) * LANES))
    if depth % 2:
        tile = add_products(tile, inputs, stride, count, depth - 1, load(panel + (depth - 1) * LANES))
    return tile
