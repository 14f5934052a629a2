"""The bridge's exceptions. Their codes go into a VI's error cluster, and never change."""

from mskacnn.errors import MskacnnError

GAP_WARNING_CODE = 5110


class BridgeError(MskacnnError):
    """An internal server error, and the base class of the others."""

    code = 5100


class MessageError(BridgeError):
    """A malformed message, or a member with an invalid value."""

    code = 5101


class VersionError(BridgeError):
    """A message of another protocol version."""

    code = 5102


class LimitError(BridgeError):
    """A documented limit of size, count or time was exceeded."""

    code = 5103


class UnknownModelError(BridgeError):
    """The server has no model of that name."""

    code = 5104


class ClosedPartError(BridgeError):
    """The part has ended, or its id is unknown to this server."""

    code = 5105


class SequenceError(BridgeError):
    """A chunk contradicts those before it: other samples at a used position, or another rate."""

    code = 5106


class LinkError(BridgeError):
    """An endpoint cannot be opened, or the server does not answer."""

    code = 5108


class ForbiddenError(BridgeError):
    """An HTTP request from an address that is not allowed, or a cross-site request."""

    code = 5109


class TooLargeError(BridgeError):
    """An upload that is too large, so that a retry cannot help."""

    code = 5111


class RefusedError(BridgeError):
    """Raised by a client for an error reply, with the server's error code."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code
