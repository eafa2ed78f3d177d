"""A job that splits a folder of documents, against the engine alone on the same chunks."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow.parquet as pq

from benchmarks import texts
from benchmarks.checks import WrongAnswer, check_vectors
from benchmarks.figures import Table
from benchmarks.in_process import passages_per_second
from benchmarks.machine import DEVICE, fast_float
from benchmarks.ours import start_worker
from benchmarks.plan import Plan
from benchmarks.texts import EMBEDDER
from busload import embed_file
from busload.batching.chunking import Splitter
from busload.producers.jobs.chunks import ModelCounter
from busload.producers.tokenizer import ServedTokenizer
from busload.workers.engines.encoder import embed
from busload.workers.engines.protocol import EngineOptions
from tests.support.processes import Stack

TOKENS, OVERLAP = 200, 20
PARAGRAPHS = 32  # in a document
SECONDS = 6  # that the engine would take over the paragraphs alone

JOB, ENGINE, SPLITTER = "chunked job", "the engine in this process", "splitting alone, on one core"


class Corpus(NamedTuple):
    """One round's documents."""

    folder: Path
    documents: dict[str, str]  # by file name
    chunks: list[str]
    splitting_seconds: float


def run(plan: Plan) -> list[Table]:
    with Stack(plan.folder) as stack:
        worker = start_worker(stack, embed=EMBEDDER)
        engine = embed.load(EngineOptions(EMBEDDER, device=DEVICE))
        stack.ready(worker)
        passages = texts.passages()
        paragraphs = plan.seconds(SECONDS) * passages_per_second(engine, texts.take(passages, 128))
        splitter = Splitter(ModelCounter(ServedTokenizer(engine.info.tokenizer), ""), TOKENS, OVERLAP)
        corpora = [
            _write_corpus(
                plan.folder / f"corpus-{number}", passages, 1 + int(paragraphs / PARAGRAPHS), splitter
            )
            for number in range(plan.rounds)
        ]
        for_job, for_engine = iter(corpora), iter(corpora)
        rates = plan.alternate(
            {
                JOB: lambda: _job_rate(stack, next(for_job)),
                ENGINE: lambda: passages_per_second(engine, next(for_engine).chunks),
            }
        )
    splitting = {SPLITTER: [len(corpus.chunks) / corpus.splitting_seconds for corpus in corpora]}
    documents, chunks = corpora[0].documents, corpora[0].chunks
    usual = np.mean([texts.count_tokens(chunk) for chunk in chunks])
    note = f"{len(documents)} documents to Parquet, timed whole: {len(chunks)} chunks of {usual:.0f} tokens."
    table = Table.of("A chunked job", "chunks/s", rates, note)
    table.compare(JOB, ENGINE, 0.9, style="percent")
    return [table, Table.of("The most that one job can split", "chunks/s of CPU time", splitting)]


def _write_corpus(folder: Path, passages: Iterator[str], count: int, splitter: Splitter) -> Corpus:
    folder.mkdir()
    documents = {f"{number:05}.md": "\n\n".join(texts.take(passages, PARAGRAPHS)) for number in range(count)}
    for name, text in documents.items():
        (folder / name).write_text(text, encoding="utf-8")
    start = time.process_time()
    chunks = [chunk.text for text in documents.values() for chunk in splitter.split([text])]
    return Corpus(folder, documents, chunks, time.process_time() - start)


def _job_rate(stack: Stack, corpus: Corpus) -> float:
    folder, documents, chunks, _ = corpus
    output = stack.folder / "chunks.parquet"
    start = time.perf_counter()
    embed_file(folder, output, chunk_tokens=TOKENS, chunk_overlap=OVERLAP, overwrite=True, url=stack.url)
    seconds = time.perf_counter() - start
    rows = pq.read_table(output).to_pylist()
    if [documents[row["id"]][row["start"] : row["end"]] for row in rows] != chunks:
        raise WrongAnswer("the job's chunks are not those that the engine was given")
    vectors = np.array([row["embedding"] for row in rows], np.float32)
    check_vectors("the job", zip(chunks, vectors, strict=True), fast_float())
    return len(chunks) / seconds
