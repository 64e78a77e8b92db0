"""An operator's commands to one robot, from a browser or from the terminal."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field, FiniteFloat, NonNegativeInt, StrictBool

from gpl.requests.parser import RequestLike
from gpl.requests.types import Mode, Pixel


class Message(BaseModel, frozen=True, extra="forbid"):
    """The base class of everything that a browser sends."""


class StartCommand(Message, frozen=True):
    """Start or resume the episode."""

    type: Literal["start"] = "start"


class RepeatCommand(Message, frozen=True):
    """Start the episode, and each following one until a `StopCommand`."""

    type: Literal["repeat"] = "repeat"


class StopCommand(Message, frozen=True):
    """Send the robot no actions until a `StartCommand`."""

    type: Literal["stop"] = "stop"


class Click(Message, frozen=True):
    """A position in a camera's image. The center of the top left pixel is (0, 0)."""

    camera: str
    x: FiniteFloat
    y: FiniteFloat


class SteerCommand(Message, frozen=True):
    """Replace the episode's request with a click, a mode's exact name or a text. With none, remove it."""

    type: Literal["steer"] = "steer"
    click: Click | None = None
    mode: str | None = None
    text: str = ""

    def build_request(self) -> RequestLike:
        """Return the argument of `Episode.steer`."""
        if self.click is not None:
            return Pixel(self.click.x, self.click.y, camera=self.click.camera)
        if self.mode is not None:
            return Mode(self.mode)
        return self.text.strip() or None


class OutcomeCommand(Message, frozen=True):
    """Record the episode's outcome."""

    type: Literal["outcome"] = "outcome"
    outcome: StrictBool | Literal["void"]


class SeekCommand(Message, frozen=True):
    """Show another frame of a dataset. Both indices count from 0."""

    type: Literal["seek"] = "seek"
    recording: NonNegativeInt
    frame: NonNegativeInt


type Command = Annotated[
    StartCommand | RepeatCommand | StopCommand | SteerCommand | OutcomeCommand | SeekCommand,
    Field(discriminator="type"),
]
