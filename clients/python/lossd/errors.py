"""The errors of the service, the same on both ends of every transport."""

from typing import Any, ClassVar


class LossdError(Exception):
    """A failed call. `code` is gRPC's name for the kind; `field` is the input or option at fault."""

    code: ClassVar[str] = "INTERNAL"
    http_status: int = 500

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.field = field

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.message, self.field)


class InvalidArgument(LossdError):
    """A malformed body, or a bad shape, value or option."""

    code = "INVALID_ARGUMENT"
    http_status = 400


class Unauthenticated(LossdError):
    """No key, or a wrong one."""

    code = "UNAUTHENTICATED"
    http_status = 401


class PermissionDenied(LossdError):
    """A request from another site's page to a server with no key."""

    code = "PERMISSION_DENIED"
    http_status = 403


class NotFound(LossdError):
    """An unknown loss or ref."""

    code = "NOT_FOUND"
    http_status = 404


class ResourceExhausted(LossdError):
    """Past a limit. Sending the same call again cannot help."""

    code = "RESOURCE_EXHAUSTED"
    http_status = 413


class Unavailable(LossdError):
    """Overloaded, shutting down or unreachable. Worth a retry."""

    code = "UNAVAILABLE"
    http_status = 503


class DeadlineExceeded(LossdError):
    """Past the caller's deadline or the server's timeout."""

    code = "DEADLINE_EXCEEDED"
    http_status = 504


class Internal(LossdError):
    """A fault in the service."""


_BY_CODE = {kind.code: kind for kind in LossdError.__subclasses__()}


def from_code(code: str, message: str, field: str | None = None) -> LossdError:
    """The error that a reply describes."""
    return _BY_CODE.get(code, Internal)(message, field)
