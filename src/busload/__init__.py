"""Durable, batched inference on Redis-backed Celery queues.

What this module exports is the whole Python interface; every module below it is private.
"""

import concurrent.futures.thread  # noqa: F401  # the clients load late, and this cannot in an atexit hook
from importlib import import_module
from typing import TYPE_CHECKING, Any

from busload.errors import (
    BusloadError,
    ConfigurationError,
    Conflict,
    InvalidRequest,
    ItemError,
    JobError,
    Overloaded,
    RateLimited,
    RedisUnavailable,
    RequestCancelled,
    RequestExpired,
    RequestFailed,
    RequestTooLarge,
    ResultTimeout,
    TransientError,
    UnknownModel,
    UnknownRequest,
)
from busload.tasks import batched

if TYPE_CHECKING:
    from busload.kinds.classify import ClassifyResult
    from busload.kinds.embed import EmbedResult
    from busload.kinds.generate import Chunk, GenerateResult, ToolCall, ToolCallDelta
    from busload.kinds.rerank import RerankResult
    from busload.kinds.task import TaskResult
    from busload.producers.client.asynchronous import AsyncClient, AsyncHandle
    from busload.producers.client.blocking import Client, Handle
    from busload.producers.jobs.api import classify_file, embed_file, generate_file, run_file
    from busload.producers.jobs.file_job import JobSummary

# Imported on first use, so that `busload --help` does not wait for numpy and redis.
_LAZY = {
    "busload.producers.client.asynchronous": ("AsyncClient", "AsyncHandle"),
    "busload.producers.client.blocking": ("Client", "Handle"),
    "busload.producers.jobs.api": ("classify_file", "embed_file", "generate_file", "run_file"),
    "busload.producers.jobs.file_job": ("JobSummary",),
    "busload.kinds.classify": ("ClassifyResult",),
    "busload.kinds.embed": ("EmbedResult",),
    "busload.kinds.generate": ("Chunk", "GenerateResult", "ToolCall", "ToolCallDelta"),
    "busload.kinds.rerank": ("RerankResult",),
    "busload.kinds.task": ("TaskResult",),
}

__all__ = [
    "AsyncClient",
    "AsyncHandle",
    "BusloadError",
    "Chunk",
    "ClassifyResult",
    "Client",
    "ConfigurationError",
    "Conflict",
    "EmbedResult",
    "GenerateResult",
    "Handle",
    "InvalidRequest",
    "ItemError",
    "JobError",
    "JobSummary",
    "Overloaded",
    "RateLimited",
    "RedisUnavailable",
    "RequestCancelled",
    "RequestExpired",
    "RequestFailed",
    "RequestTooLarge",
    "RerankResult",
    "ResultTimeout",
    "TaskResult",
    "ToolCall",
    "ToolCallDelta",
    "TransientError",
    "UnknownModel",
    "UnknownRequest",
    "batched",
    "classify_file",
    "embed_file",
    "generate_file",
    "run_file",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        for module, names in _LAZY.items():
            if name in names:
                return getattr(import_module(module), name)
        raise AttributeError(f"module 'busload' has no attribute {name!r}")
