"""The routes of stored tensors."""

from dataclasses import asdict
from typing import Annotated

import numpy as np
from fastapi import APIRouter, Path, Query, Request

from lossd.errors import InvalidArgument
from lossd.tensors import Buffer, StoredTensor
from lossd_service.api.gateway import UPLOAD_MEMORY, Gateway
from lossd_service.api.rest import json_calls, schemas
from lossd_service.api.rest.asgi import read_chunks
from lossd_service.api.rest.forms import JSON_REQUEST_COST, is_safetensors
from lossd_service.api.rest.requests import declared_size
from lossd_service.api.ticket import Ticket

_Ref = Annotated[str, Path(json_schema_extra={"pattern": schemas.REF_PATTERN})]
_Temporary = Annotated[bool, Query(description="Let the store drop these tensors when it needs room.")]


def tensor_routes(gateway: Gateway) -> APIRouter:
    router = APIRouter(prefix="/v1/tensors", tags=["stored tensors"])
    store = gateway.store

    @router.post("")
    async def put_tensors(request: Request, temporary: _Temporary = False) -> schemas.StoredTensors:
        """Stores named tensors. The reply comes once they are safely on disk."""
        ticket: Ticket = request.scope["lossd.ticket"]
        ticket.operation = "put"
        if unknown := sorted(request.query_params.keys() - {"temporary"}):
            raise InvalidArgument(
                f"{unknown[0][:80]} is unknown; the only option is temporary", unknown[0][:80]
            )
        if is_safetensors(ticket.headers.get(b"content-type", b"")):
            ticket.admit(UPLOAD_MEMORY)
            stored = await store.put_file(read_chunks(request.receive, gateway.limits), temporary)
        else:
            body = await _read_json(ticket, request)
            tensors = await gateway.loop.run_in_executor(gateway.codec_thread, _decode_tensors, body)
            stored = await store.put(tensors, temporary)
        return schemas.StoredTensors(tensors={name: _described(tensor) for name, tensor in stored.items()})

    @router.get("")
    async def list_tensors() -> schemas.TensorList:
        """Describes every stored tensor."""
        return schemas.TensorList(tensors=[_described(tensor) for tensor in await store.list()])

    @router.get("/{ref}")
    async def get_tensor(ref: _Ref) -> schemas.StoredTensor:
        """Describes one stored tensor."""
        return _described(await store.describe(ref))

    @router.delete("/{ref}")
    async def delete_tensor(ref: _Ref) -> dict[str, str]:
        """Deletes a stored tensor. Calls that are using it finish."""
        await store.delete(ref)
        return {}

    return router


def _described(tensor: StoredTensor) -> schemas.StoredTensor:
    return schemas.StoredTensor(**asdict(tensor))


async def _read_json(ticket: Ticket, request: Request) -> bytearray:
    limits = ticket.gateway.limits
    limits.check_request(declared_size(ticket.headers), is_json=True)
    ticket.admit()
    body = bytearray()
    async for chunk in read_chunks(request.receive, limits):
        body += chunk
        limits.check_request(len(body), is_json=True)
        ticket.hold(len(body) * JSON_REQUEST_COST)
    return body


def _decode_tensors(body: Buffer) -> dict[str, np.ndarray]:
    tensors, others = json_calls.decode_fields(body)
    for name, value in others.items():
        if not isinstance(value, int | float):
            raise InvalidArgument(f"{name[:80]} must be a number or nested lists of numbers", name[:80])
        tensors[name] = json_calls.array_of([value], name[:80]).reshape(())
    for name, tensor in tensors.items():
        if isinstance(tensor, str):
            raise InvalidArgument(f"{name[:80]} is a ref, so it is stored already", name[:80])
    return tensors
