from types import SimpleNamespace

import numpy as np
import pytest

from busload.kinds.embed import Embed, EmbedBody

BODY = EmbedBody(input=["a"], encoding_format="base64")
ITEMS = [SimpleNamespace(tokens=tokens, truncated=tokens == 4) for tokens in (3, 4, 5)]


@pytest.mark.parametrize("width", [1, 2, 3, 1024])
def test_vectors_are_stored_together_as_each_is_alone(width):
    vectors = np.random.default_rng(0).standard_normal((3, 1025), np.float32)[:, :width]
    pairs = zip(vectors, ITEMS, strict=True)
    alone = [Embed().encode_item(BODY, vector, item.tokens, item.truncated) for vector, item in pairs]
    assert Embed().encode_together(BODY, list(vectors), ITEMS) == alone


@pytest.mark.parametrize("odd", [[1.0, np.nan], [np.inf, 1.0], [1.0]])
def test_an_odd_vector_leaves_each_to_be_stored_alone(odd):
    assert Embed().encode_together(BODY, [[1.0, 2.0], odd, [3.0, 4.0]], ITEMS) is None
