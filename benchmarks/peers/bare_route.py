"""FastAPI with no queue behind it: reads an embedding request, and returns the reply in BARE_REPLY."""

import os

import orjson
from fastapi import FastAPI, Request, Response
from pydantic import BaseModel

REPLY = orjson.loads(os.environ["BARE_REPLY"])

app = FastAPI()


class Body(BaseModel):
    model: str
    input: str | list[str]
    encoding_format: str = "float"


@app.post("/bare/embeddings")
async def bare(request: Request) -> Response:
    orjson.loads(await request.body())
    return Response(orjson.dumps(REPLY), media_type="application/json")


@app.post("/typed/embeddings")
async def typed(body: Body) -> Response:
    return Response(orjson.dumps(REPLY), media_type="application/json")
