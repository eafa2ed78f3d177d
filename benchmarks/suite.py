"""The list of benchmarks, and how one is run."""

import shutil
import time
from datetime import UTC, datetime
from importlib import import_module

from benchmarks import machine
from benchmarks.figures import Result
from benchmarks.peers import venvs
from benchmarks.plan import Plan

# name: (summary, the peers that it installs). Each is a module with a function `run(plan) -> list[Table]`.
BENCHMARKS: dict[str, tuple[str, tuple[str, ...]]] = {
    "stock": ("Every kind through Python, HTTP and a job, against the stock library", ()),
    "embed-engine": ("The embedding engine against sentence-transformers, and the device's FLOPs", ()),
    "generate-engine": ("The generation engine against transformers, and the device's ceilings", ()),
    "embed-http": ("Embedding over HTTP, against Infinity", ("infinity",)),
    "encoder-host": ("The host's time for a batch through an encoder, with kernels that cost nothing", ()),
    "int8-accuracy": ("How close int8's vectors stay to float32's, on varied text", ()),
    "rerank": ("Rerank over HTTP, beside Infinity", ("infinity",)),
    "generate-http": ("Generation over HTTP, in float and in int8, against llama.cpp and vLLM", ()),
    "generate-long": ("A prompt of 4,000 tokens over HTTP, against llama.cpp", ()),
    "generate-host": ("The host's time for a generation step, with kernels that cost nothing", ()),
    "generate-prefix": ("Time to the first token with a shared prefix", ()),
    "drafts": ("Generation with drafts from the prompt, against generation without", ()),
    "structured": ("Constrained generation against free, and the steps that forced tokens save", ()),
    "adapters": ("Four LoRA adapters in one batch, against the base and against taking turns", ()),
    "sharing": ("A worker at its first start, idle, beside another and beside a busy process", ()),
    "many-models": ("Twenty models with room for three, against least recently used", ()),
    "swaps": ("A request to an unloaded model, and what 200 swaps leave behind", ()),
    "up": ("The memory and the time to ready of `busload up`, against the last release", ()),
    "one-model": ("A worker with one model, against the last release", ()),
    "worker-cpu": ("A worker's CPU per request, against a plain Celery task", ()),
    "scaling": ("Throughput with 1 to 8 workers", ()),
    "redis-limit": ("The request rate at which one Redis becomes the limit", ()),
    "replicas": ("What waiting for a replica costs", ()),
    "backlog": ("A request's cost among 1,000 models, 1,000 tenants and 1,000,000 queued", ()),
    "distant-redis": ("How busy a worker stays, 20 ms from Redis", ()),
    "lone-query": ("A lone query's time outside the model, over HTTP", ()),
    "gateway": ("The gateway's CPU per request, and its Redis connections", ()),
    "redis-memory": ("Redis's memory under steady synchronous load", ()),
    "job": ("A file job, alone and beside live queries", ()),
    "feed": ("The passages a second that a job, Redis and a worker can feed a model that costs nothing", ()),
    "labelling": ("A labelling job, beside any OpenAI-compatible server", ()),
    "chunks": ("A job that splits documents, against the engine on the same chunks", ()),
    "job-memory": ("A file job's memory, and Redis's, as the file grows", ()),
    "long-texts": ("Urgent queries beside texts of a million characters", ()),
    "light-tenant": ("A light tenant's queries, beside another's backlog in the same lane", ()),
    "weights": ("Tenants' shares of a model by weight", ()),
    "window": ("The self-tuning window against fixed ones, on a simulated clock", ()),
}
# These are about the CPU's kernels and cores, or about the host's own time.
CPU_ONLY = ("int8-accuracy", "sharing", "swaps", "up", "generate-host", "encoder-host", "feed")


def measure(name: str, plan: Plan) -> Result:
    versions = machine.versions()
    for peer in BENCHMARKS[name][1]:
        versions[peer] = venvs.version(peer)
    shutil.rmtree(plan.folder, ignore_errors=True)
    plan.folder.mkdir(parents=True)
    start = time.monotonic()
    tables = import_module(f"benchmarks.{name.replace('-', '_')}").run(plan)
    return Result(
        date=datetime.now(UTC).date().isoformat(),
        seconds=time.monotonic() - start,
        quick=plan.quick,
        flags=plan.flags,
        hardware=machine.hardware(),
        versions=versions,
        tables=tables,
    )
