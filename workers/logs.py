"""Logging. Lines carry request and batch ids, and never a caller's text."""

import logging
import traceback
from pathlib import Path


def without_text(error: BaseException) -> str:
    """An exception's type and place. Its message is left out, since that can quote the input."""
    frames = traceback.extract_tb(error.__traceback__)
    place = f" at {Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else ""
    return type(error).__name__ + place


def configure(level: str, log_format: str) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.WARNING)
    logging.getLogger("busload").setLevel(level.upper())
    # Celery logs a traceback at each failed reconnect, and the drain loop has already said so in a line.
    for name in ("celery", "kombu"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
