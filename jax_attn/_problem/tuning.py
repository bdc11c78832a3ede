"""What a measurement can decide about a call."""

from typing import NamedTuple


class Settings(tuple[tuple[str, int | str], ...]):
    """How an implementation runs a pass, such as its tile sizes: a hashable mapping from names to values."""

    @classmethod
    def create(cls, /, **values: int | str) -> "Settings":
        return cls(sorted(values.items()))


class Candidate(NamedTuple):
    implementation: str
    settings: Settings = Settings()


class Winner(NamedTuple):
    """The fastest candidate for one pass of one call, on one kind of device."""

    device_kind: str
    tuning_key: str  # The call's `Problem.tuning_key`.
    pass_name: str  # "forward" or "backward".
    candidate: Candidate
