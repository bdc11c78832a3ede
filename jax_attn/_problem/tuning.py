"""What a measurement can decide about a call."""

from typing import Any, Literal, NamedTuple

Direction = Literal["forward", "backward"]
DIRECTIONS: tuple[Direction, ...] = ("forward", "backward")


class Settings(tuple[tuple[str, Any], ...]):
    """One of the ways in which an implementation can run a pass: numbers, flags and words, by name."""

    @classmethod
    def of(cls, /, **values: Any) -> "Settings":
        return cls(sorted(values.items()))


class Candidate(NamedTuple):
    implementation: str
    settings: Settings = Settings()


class Winner(NamedTuple):
    """The fastest candidate for one pass of one call, on one kind of device."""

    device: str  # `Target.kind`
    call: str  # `Problem.label`
    direction: Direction
    candidate: Candidate
