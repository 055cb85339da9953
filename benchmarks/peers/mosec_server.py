"""Mosec, tuned: dynamic batching, orjson, one worker per core."""

import os

import numpy as np
import orjson
from job import evaluate
from mosec import Server, Worker


class CrossEntropy(Worker):
    def deserialize(self, data):
        body = orjson.loads(data)
        return np.array(body["logits"], np.float32), np.array(body["target"], np.int64)

    def forward(self, data):
        return evaluate(data)

    def serialize(self, data):
        reply = {"value": data[0], "gradients": {"logits": data[1]}}
        return orjson.dumps(reply, option=orjson.OPT_SERIALIZE_NUMPY)


if __name__ == "__main__":
    server = Server()
    server.append_worker(
        CrossEntropy,
        num=os.cpu_count(),
        max_batch_size=int(os.environ.get("BATCH", "32")),
        max_wait_time=1,
        route="/v1/gradient/cross_entropy",
    )
    server.run()
