"""The interface between the server and a wire protocol."""

from typing import Protocol


class Session(Protocol):
    """The state of one connection. Each method returns the message to send, or None to send nothing."""

    def build_metadata_message(self) -> bytes | None:
        """Return the message to send when the connection opens."""

    def build_error_message(self, text: str) -> bytes | str | None:
        """Return the reply to the latest message, whose handling failed with the error `text`."""

    async def handle_message(self, data: bytes | str) -> bytes | None:
        """Return the reply to one of the client's messages."""
