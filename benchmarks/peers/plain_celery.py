"""The cheap engine's work as an ordinary Celery task, on the Redis that BUSLOAD_REDIS_URL names."""

import os

from celery import Celery

from tests.support.cheap import vector_of


def create_app(url: str | None) -> Celery:
    return Celery("plain", broker=url, backend=url)


app = create_app(os.environ.get("BUSLOAD_REDIS_URL"))


@app.task(name="embed")
def embed(text: str) -> list[float]:
    return vector_of(text).tolist()
