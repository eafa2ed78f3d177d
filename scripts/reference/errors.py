"""The exceptions that Python callers get."""

import busload
from scripts.reference.markdown import table


def exceptions() -> str:
    classes = [each for each in vars(busload.errors).values() if _is_public_error(each)]
    return table(("Exception", "Meaning"), [(f"`{each.__name__}`", each.__doc__) for each in classes])


def _is_public_error(value: object) -> bool:
    is_error = isinstance(value, type) and issubclass(value, busload.BusloadError)
    return is_error and value is not busload.BusloadError and value.__name__ in busload.__all__
