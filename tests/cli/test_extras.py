"""What a stack of this machine needs to have installed."""

import sys

import pytest

from busload.cli.local_stack import require_for_worker
from busload.errors import ConfigurationError


def test_only_a_model_needs_torch(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    require_for_worker("worker", [("task", "app:score")])
    with pytest.raises(ConfigurationError, match="this needs torch"):
        require_for_worker("worker", [("task", "app:score"), ("embed", "a-model")])
