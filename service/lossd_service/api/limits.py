"""The size and time limits, and the errors that name them."""

from dataclasses import dataclass

from lossd.errors import DeadlineExceeded, ResourceExhausted

MAX_HEADERS_SIZE = 64 << 10


def in_units(size: int) -> str:
    for shift, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if size >> shift:
            return f"{size / (1 << shift):.4g} {unit}"
    return f"{size} bytes"


def too_large(what: str, limit: int, flag: str, advice: str) -> ResourceExhausted:
    return ResourceExhausted(f"{what} is over the limit of {in_units(limit)} ({flag}); {advice}")


@dataclass(frozen=True, slots=True)
class Limits:
    """Sizes are in bytes and times in seconds. Each field has a flag of the same name."""

    max_request_size: int
    max_json_size: int
    max_pending_size: int
    max_store_size: int
    timeout: float
    idle_timeout: float

    def check_request(self, size: int, is_json: bool) -> None:
        if is_json and size > self.max_json_size < self.max_request_size:
            advice = "send the tensors in the binary form (Content-Type: application/x-safetensors)"
            raise too_large("the JSON body", self.max_json_size, "--max-json-size", advice)
        if size > self.max_request_size:
            advice = "send fewer rows at a time, or store the tensors and send their refs"
            raise too_large("the request", self.max_request_size, "--max-request-size", advice)

    def check_reply(self, size: int) -> None:
        if size > self.max_request_size:
            advice = "ask for fewer rows or calls at a time"
            raise too_large("the reply", self.max_request_size, "--max-request-size", advice)

    def timed_out(self) -> DeadlineExceeded:
        return DeadlineExceeded(f"the call took longer than {self.timeout:g} s (--timeout)")

    def stalled(self) -> DeadlineExceeded:
        return DeadlineExceeded(f"the request made no progress for {self.idle_timeout:g} s (--idle-timeout)")
