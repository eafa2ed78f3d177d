import pytest

from tests.support.waiting import wait_until


@pytest.fixture
def unserved(stack):
    """Register a cheap model and leave it with no worker, so that its requests stay in line."""

    def register(kind="embed", **settings):
        worker = stack.cheap(kind, **settings)
        worker.stop()
        wait_until(lambda: not stack.survey().workers)

    return register
