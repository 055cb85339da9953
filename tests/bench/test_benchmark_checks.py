"""A benchmark must give no figure for a server that answers wrongly."""

import dataclasses

import psutil
import pytest
from benchmarks import loads, wire
from benchmarks.harness import Server, WrongReply
from benchmarks.problem import SMALL, cross_entropy

ENCODINGS = [
    *(wire.rest_json, wire.rest_binary, wire.rest_batch),
    *(wire.grpc_unary, wire.grpc_batch, wire.oip_binary, wire.oip_grpc),
]


@pytest.fixture
def target(server):
    return Server(psutil.Process(server.process.pid), server.http_port, server.grpc_port)


def off_in_one_element(problem):
    gradient = problem.gradients["logits"].copy()
    gradient[17, gradient[17].argmax()] *= 1.01
    return dataclasses.replace(problem, gradients={"logits": gradient})


@pytest.mark.parametrize("encode", ENCODINGS)
def test_every_protocol_checks_the_value_and_each_element(target, encode):
    problem = cross_entropy(SMALL)
    with loads.caller(target, encode(problem)) as call:
        reply = call()
    encode(problem).check(reply)
    for wrong in (off_in_one_element(problem), dataclasses.replace(problem, value=problem.value * 1.001)):
        with pytest.raises(WrongReply):
            encode(wrong).check(reply)


@pytest.mark.external
@pytest.mark.parametrize(
    ("rate", "encode"), [(loads.http_rate, wire.rest_json), (loads.grpc_rate, wire.grpc_unary)]
)
def test_the_load_generators_check_replies(target, rate, encode):
    problem = cross_entropy(SMALL)
    assert rate(target, encode(problem), 2) > 0
    with pytest.raises(WrongReply):
        rate(target, encode(off_in_one_element(problem)), 2)
