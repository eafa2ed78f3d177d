"""How close int8 stays to float32, on text that is unlike the sentences which prepare a model for it."""

import itertools

import numpy as np
from numpy.typing import NDArray

from benchmarks.figures import Row, Table, Target
from benchmarks.plan import Plan, progress
from tests.support.encoders import cosines, load, vectors
from tests.support.varied import LOWEST_COSINE, top_ten_overlap, varied_texts

LEAST_OVERLAP = 0.97
_BATCH = 16


def run(plan: Plan) -> list[Table]:
    kinds = varied_texts(plan.size(60, 4))
    return [_accuracy(model, kinds) for model in list(LOWEST_COSINE)[: plan.size(None, 1)]]


def _accuracy(model: str, kinds: dict[str, list[str]]) -> Table:
    texts = list(itertools.chain(*kinds.values()))
    exact, rough = (_vectors(model, dtype, texts) for dtype in ("float32", "int8"))
    close, overlaps = cosines(exact, rough), top_ten_overlap(exact, rough)
    kind_of = np.array([kind for kind, members in kinds.items() for _ in members])

    def row(name: str, chosen: NDArray[np.bool_]) -> Row:
        found = close[chosen]
        note = f"{len(found)} texts; lowest cosine {found.min():.4f}, mean {found.mean():.4f}"
        return Row(side=name, samples=[100 * overlaps[chosen].mean()], note=note)

    return Table(
        title=f"{model} in int8, against float32",
        unit="% of the ten nearest texts kept",
        rows=[*(row(kind, kind_of == kind) for kind in kinds), row("all", np.full(len(texts), True))],
        targets=[
            Target(claim="Lowest cosine", value=close.min(), bound=LOWEST_COSINE[model], style="plain"),
            Target(claim="Top-10 overlap", value=overlaps.mean(), bound=LEAST_OVERLAP, style="percent"),
        ],
        chart="none",
    )


def _vectors(model: str, dtype: str, texts: list[str]) -> NDArray[np.float32]:
    progress(f"{model} in {dtype}")
    engine = load(model, dtype=dtype)
    return np.concatenate([vectors(engine, texts[at : at + _BATCH]) for at in range(0, len(texts), _BATCH)])
