"""The server: listeners -> Handler -> StreamedPart or Monitor -> PartScorer, and StreamedPart -> Journal."""

from mskacnn.bridge.server.server import ANY_FREE_PORT, Server

__all__ = ["ANY_FREE_PORT", "Server"]
