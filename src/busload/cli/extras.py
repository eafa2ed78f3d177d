"""A clear error for a command whose extra is not installed."""

from importlib.util import find_spec

from busload.errors import ConfigurationError, install_hint


def require(extra: str, *modules: str) -> None:
    if missing := [module for module in modules if find_spec(module) is None]:
        raise ConfigurationError(f"this needs {', '.join(missing)}; {install_hint(extra)}")
