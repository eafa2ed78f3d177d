"""What every engine needs when it loads a model from the hub or a folder."""

import contextlib
import ctypes
import hashlib
import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import huggingface_hub
import transformers
from huggingface_hub import errors as hub_errors

from busload.errors import BusloadError, ConfigurationError, ModelLoadError
from busload.workers.engines.failures import is_out_of_memory
from busload.workers.engines.ladder import NoSafePath
from busload.workers.engines.protocol import EngineOptions

# Weights, configuration, vocabularies, templates and code; not model cards, or exports for other runtimes.
_DECIDING_SUFFIXES = frozenset({".safetensors", ".bin", ".json", ".txt", ".model", ".jinja", ".py"})
_EXPORT_FOLDERS = frozenset({"onnx", "openvino"})


@contextlib.contextmanager
def loading(options: EngineOptions) -> Iterator[None]:
    """Load without progress bars, and turn whatever the loaders raise into one line."""
    transformers.logging.disable_progress_bar()
    # Their warnings go through the worker's handler, and so follow --log-format.
    transformers.logging.disable_default_handler()
    transformers.logging.enable_propagation()
    logging.getLogger("huggingface_hub").handlers.clear()
    for source in (options.model, *options.adapters.values()):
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
    _return_freed_memory()


def _return_freed_memory() -> None:
    """glibc would keep what the stock model and the checks took, which can be more than what stays."""
    with contextlib.suppress(AttributeError, OSError):  # any other C library
        ctypes.CDLL(None).malloc_trim(0)


def weights_revision(options: EngineOptions) -> str:
    """The commit of a hub model, or a digest of a folder's content. Call it after the model has loaded."""
    if Path(options.model).is_dir():
        return _digest(Path(options.model))
    for name in ("config.json", "modules.json", "adapter_config.json"):
        cached = huggingface_hub.try_to_load_from_cache(options.model, name, revision=options.revision)
        if isinstance(cached, str):
            return Path(cached).parent.name
    return str(huggingface_hub.model_info(options.model, revision=options.revision).sha)


def pinned(options: EngineOptions, weights: str) -> EngineOptions:
    """Options that load the same model again, for a safer path, even if its branch has moved since."""
    return options if Path(options.model).is_dir() else replace(options, revision=weights)


def _digest(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(folder.rglob("*")):
        name = path.relative_to(folder)
        aside = name.parts[0] in _EXPORT_FOLDERS or any(part.startswith(".") for part in name.parts)
        if path.suffix in _DECIDING_SUFFIXES and path.is_file() and not aside:
            with path.open("rb") as file:
                digest.update(bytes(name) + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def failure_reason(error: BaseException, options: EngineOptions) -> str:
    """Why a loader failed, and what to do."""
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
                return "it does not fit in memory; use a smaller model or --dtype"
        cause = cause.__cause__ or cause.__context__
    if "trust_remote_code" in str(error):
        return "it runs its own code; read that code, then pass --trust-remote-code"
    return str(error).strip().partition("\n")[0] or type(error).__name__
