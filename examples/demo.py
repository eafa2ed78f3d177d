"""`make demo`: start a stack, and send real text through it."""

import asyncio
import time
from collections import Counter
from pydoc_data.topics import topics

import numpy as np

from busload import AsyncClient
from busload.cli.local_stack import private_stack
from busload.kinds import DEFAULT_MODELS

PASSAGES = 400
QUESTIONS = [
    "How do I catch an exception?",
    "Can a string be changed in place?",
    "What is a default argument?",
]
PROMPTS = ["In one sentence, what is a bus?", "Name three fruits.", "In one sentence, why is the sky blue?"]


def passages() -> list[str]:
    """Prose paragraphs from the language reference that comes with Python."""
    paragraphs = (paragraph for topic in topics.values() for paragraph in topic.split("\n\n"))
    prose = {" ".join(p.split()) for p in paragraphs if p[:1].isupper() and p.rstrip().endswith(".")}
    chosen = sorted(text for text in prose if 12 <= len(text.split()) <= 60)
    return chosen[:: max(1, len(chosen) // PASSAGES)][:PASSAGES]


async def search(client: AsyncClient) -> None:
    texts = passages()
    print(f"\nEmbedding {len(texts)} passages, each as a request of its own.")
    began = time.perf_counter()
    handles = await asyncio.gather(*(client.embed(text) for text in texts))
    results = await asyncio.gather(*(handle.result(timeout=300) for handle in handles))
    seconds = time.perf_counter() - began
    riders = Counter(result.timing.batch_size for result in results)
    batches = ", ".join(f"{round(count / size)} of {size}" for size, count in sorted(riders.items()))
    print(f"  Throughput: {len(texts) / seconds:.0f} passages/s")
    print(f"  Batch sizes: {batches}")

    index = np.concatenate([result.vectors for result in results])
    asked = await (await client.embed(QUESTIONS)).result(timeout=60)
    for question, similarity in zip(QUESTIONS, asked.vectors @ index.T, strict=True):
        print(f"\nNearest to {question!r}:")
        for row in np.argsort(-similarity)[:2]:
            print(f"  {similarity[row]:.2f}  {texts[row][:96]}...")


async def chat(client: AsyncClient) -> None:
    print(f"\nAnswering {len(PROMPTS)} prompts in one running batch.")
    began = time.perf_counter()
    handles = [
        await client.generate(messages=[{"role": "user", "content": prompt}], max_tokens=48, temperature=0)
        for prompt in PROMPTS
    ]
    for prompt, handle in zip(PROMPTS, handles, strict=True):
        print(f"\n> {prompt}")
        async for chunk in handle.stream(timeout=300):
            print(chunk.text, end="", flush=True)
        print()
    results = [await handle.result() for handle in handles]
    tokens = sum(result.usage.completion_tokens for result in results)
    print(f"\n  Throughput: {tokens / (time.perf_counter() - began):.0f} tokens/s")
    print(f"  Batch size: {max(result.timing.batch_size for result in results)}")


async def main(url: str) -> None:
    async with AsyncClient(url) as client:
        await search(client)
        await chat(client)


if __name__ == "__main__":
    print("Starting Redis and a worker. The first run downloads its two models, about 400 MB.", flush=True)
    with private_stack([("embed", DEFAULT_MODELS["embed"]), ("generate", DEFAULT_MODELS["generate"])]) as url:
        asyncio.run(main(url))
    print("\nTo keep a stack running, with the HTTP gateway and Flower: .venv/bin/busload up")
