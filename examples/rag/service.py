"""Answers questions from passages: embed, search, rerank, and stream the answer.

Each call below is for one question. The workers batch it with those of everyone else who is asking.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated

from fastapi import Body, FastAPI
from fastapi.sse import EventSourceResponse, ServerSentEvent

from busload import AsyncClient, BusloadError

CANDIDATES, SOURCES = 8, 2
# Past this many seconds nobody is waiting any more, so the workers drop the request.
EXPIRES = 120

client = AsyncClient()


@asynccontextmanager
async def lifespan(_: FastAPI) -> AsyncIterator[None]:
    async with client:
        yield


app = FastAPI(lifespan=lifespan)


async def retrieve(question: str) -> list[str]:
    embedding = await client.embed(question, expires=EXPIRES)
    [vector] = (await embedding.result()).vectors

    search = await client.submit("search", {"vector": vector.tolist(), "limit": CANDIDATES}, expires=EXPIRES)
    candidates = (await search.result()).output

    rerank = await client.rerank(question, candidates, top_n=SOURCES, expires=EXPIRES)
    return [candidates[index] for index in (await rerank.result()).ranking]


async def answer(question: str, sources: list[str]) -> AsyncIterator[str]:
    prompt = "\n".join([*sources, "", f"Answer in one sentence, from the text above. {question}"])
    generation = await client.generate(
        messages=[{"role": "user", "content": prompt}], max_tokens=48, temperature=0, expires=EXPIRES
    )
    async for chunk in generation.stream():
        if chunk.text:
            yield chunk.text


@app.post("/ask", response_class=EventSourceResponse)
async def ask(question: Annotated[str, Body(embed=True, min_length=1)]) -> AsyncIterator[ServerSentEvent]:
    try:
        sources = await retrieve(question)
        yield ServerSentEvent(event="sources", data=sources)
        async for text in answer(question, sources):
            yield ServerSentEvent(event="text", data=text)
    except BusloadError as error:
        yield ServerSentEvent(event="error", data=error.as_dict())
