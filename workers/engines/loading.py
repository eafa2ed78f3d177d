"""What every engine needs when it loads a model from the hub or a folder."""

import contextlib
import logging
import re
import traceback
from collections.abc import Iterator
from pathlib import Path

import transformers
from huggingface_hub import errors as hub_errors

from busload.errors import BusloadError, ConfigurationError, ModelLoadError
from busload.workers.engines.default_dtype import keep_default_dtype
from busload.workers.engines.failures import TOO_LARGE, first_line, is_out_of_memory
from busload.workers.engines.ladder import NoSafePath
from busload.workers.engines.memory import return_freed_memory
from busload.workers.engines.protocol import EngineOptions
from busload.workers.engines.weights import SERVE_ELSEWHERE, UnfitModel

_GGUF = "it is a GGUF model; serve it with llama.cpp, and give that server's address as --backend-url"


@contextlib.contextmanager
def loading(options: EngineOptions) -> Iterator[None]:
    """Load without progress bars, and turn whatever the loaders raise into one line."""
    keep_default_dtype()
    transformers.logging.disable_progress_bar()
    # Their warnings go through the worker's handler, and so follow --log-format.
    transformers.logging.disable_default_handler()
    transformers.logging.enable_propagation()
    logging.getLogger("huggingface_hub").handlers.clear()
    for source in (options.model, *options.adapters.values()):
        if Path(source).is_file():
            reason = (
                _GGUF if _is_gguf(Path(source)) else "it is a file; give the folder that has its config.json"
            )
            raise ModelLoadError(f"cannot load {source}: {reason}")
        if source.startswith(("/", ".", "~")) and not Path(source).is_dir():
            raise ModelLoadError(f"cannot load {source}: there is no such folder")
    try:
        yield
    except BusloadError:
        raise
    except Exception as error:
        if isinstance(error, NoSafePath) and options.dtype == "int8":
            message = f"{options.model} cannot run in int8, because {error.findings[-1].reason}"
            raise ConfigurationError(f"{message}; drop --dtype int8") from error
        raise ModelLoadError(f"cannot load {options.model}: {failure_reason(error, options)}") from error
    return_freed_memory()


def failure_reason(error: BaseException, options: EngineOptions) -> str:
    """Why a loader failed, and what to do."""
    if isinstance(error, UnfitModel):
        return str(error)
    if isinstance(error, NoSafePath):
        last = error.findings[-1]
        wrong = f"it fails the checks at load, since {last.reason}; use another model"
        return wrong if last.outcome == "wrong" else str(last.reason)
    if _is_gguf(Path(options.model)):
        return _GGUF
    cause: BaseException | None = error
    while cause is not None:
        match cause:
            case hub_errors.GatedRepoError():
                return "it is gated; accept its terms on the hub, and set HF_TOKEN"
            case hub_errors.RevisionNotFoundError():
                return f"it has no revision {options.revision!r}"
            case hub_errors.RepositoryNotFoundError() | hub_errors.HFValidationError():
                return "it is neither a folder nor a model on the hub; check the name, or set HF_TOKEN"
            case hub_errors.LocalEntryNotFoundError() | hub_errors.OfflineModeIsEnabled():
                return "it is not in the cache, and the hub did not supply it; check the name and the network"
            case _ if is_out_of_memory(cause):
                return TOO_LARGE
        cause = cause.__cause__ or cause.__context__
    if "trust_remote_code" in str(error):
        return "it runs its own code; read that code, then pass --trust-remote-code"
    reason = first_line(error)
    if part := re.match(r"Can't load (\w+ processor|feature extractor)", reason):
        return (
            f"it also takes images or sound, and its {part[1]}'s files are missing; copy them from its base"
        )
    if any("quantizers" in Path(frame.filename).parts for frame in traceback.extract_tb(error.__traceback__)):
        return f"it is quantised, in a way that cannot run here ({reason}); {SERVE_ELSEWHERE}"
    return reason


def _is_gguf(source: Path) -> bool:
    if source.is_file():
        with source.open("rb") as file:
            return file.read(4) == b"GGUF"
    if source.is_dir():
        return any(source.glob("*.gguf")) and not any(source.glob("*.safetensors"))
    return "gguf" in str(source).casefold()  # as such models are named on the hub
