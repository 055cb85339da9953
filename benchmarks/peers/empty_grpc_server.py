"""The most that grpcio allows: every unary call gets an empty reply. One process a core, as lossd has."""

import multiprocessing
import os
import sys

import grpc
import uvloop


async def reply(request, context):
    return b""


async def serve(port):
    handlers = {"Call": grpc.unary_unary_rpc_method_handler(reply)}
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("Empty", handlers)])
    server.add_insecure_port(f"127.0.0.1:{port}")
    await server.start()
    await server.wait_for_termination()


def work(port):
    uvloop.run(serve(port))


if __name__ == "__main__":
    for _ in os.sched_getaffinity(0):
        multiprocessing.Process(target=work, args=(sys.argv[1],)).start()
