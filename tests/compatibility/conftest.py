import pytest

from tests.compatibility.old_store import fill
from tests.compatibility.releases import RELEASES, ReleasedStack, Tree
from tests.support.processes import Stack


@pytest.fixture(scope="session", params=RELEASES)
def release(request, tmp_path_factory):
    """Each released version in turn, as a `Tree`."""
    return Tree.of_commit(request.param, tmp_path_factory.mktemp(request.param))


@pytest.fixture
def old(release, stack):
    """The release, on the Redis of `stack`."""
    return ReleasedStack(release, stack)


@pytest.fixture(scope="module")
def shared_stack(release, tmp_path_factory):
    """A Redis for a whole module, and a new one for each release."""
    with Stack(tmp_path_factory.mktemp("stack")) as stack:
        yield stack


@pytest.fixture(scope="session")
def old_store(release, tmp_path_factory):
    """All that the release can leave in Redis, as an `OldStore`."""
    with Stack(tmp_path_factory.mktemp("old-store")) as stack:
        return fill(ReleasedStack(release, stack))
