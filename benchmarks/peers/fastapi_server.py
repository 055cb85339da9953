"""What a team writes in an afternoon: a pydantic model and torch autograd, with no batching."""

import numpy as np
from fastapi import FastAPI
from job import evaluate
from pydantic import BaseModel

app = FastAPI()


class Request(BaseModel):
    logits: list[list[float]]
    target: list[int]


class Reply(BaseModel):
    value: float
    gradients: dict[str, list[list[float]]]


@app.post("/v1/gradient/cross_entropy")
async def gradient(request: Request) -> Reply:
    [(value, grad)] = evaluate([(np.array(request.logits, np.float32), np.array(request.target))])
    return Reply(value=value, gradients={"logits": grad.tolist()})
