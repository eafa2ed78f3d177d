import pytest

from benchmarks.checks import WrongAnswer
from benchmarks.kinds import KINDS
from benchmarks.plan import Plan
from benchmarks.sizes import step_bytes
from benchmarks.stock.cases import CASES, LARGE
from benchmarks.texts import EMBEDDER, GENERATOR, RERANKER

TEXTS = [
    "Translate to German: An exception is handled by the nearest try statement that names its class.",
    "Translate to German: The house is small.",
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "model"), [("embed", EMBEDDER), ("rerank", RERANKER), ("generate", "google/flan-t5-small")]
)
def test_answers_count_only_for_their_own_inputs(name, model):
    kind = KINDS[name](model, max_tokens=8)
    answers = kind.stock("float32", 2, TEXTS)
    kind.check("right", TEXTS, answers)
    with pytest.raises(WrongAnswer, match="muddled"):
        kind.check("muddled", TEXTS, answers[::-1])


def test_rounds_have_new_texts_of_the_same_lengths(tmp_path):
    rounds = CASES["mpnet"].inputs(Plan(tmp_path), LARGE)
    first, second = next(rounds), next(rounds)
    assert not set(first) & set(second)
    assert sorted(text.count(" ") for text in first) == sorted(text.count(" ") for text in second)


def test_a_step_reads_every_weight_once():
    parameters = 134_515_008  # as transformers counts them
    assert step_bytes(GENERATOR, 2, context=0) == pytest.approx(2 * parameters, rel=0.001)
