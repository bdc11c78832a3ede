"""The three layouts, defined without the library. Tests make batch-major arrays, and convert them for a call."""

from typing import NamedTuple

PER_TOKEN = ("query_segment_ids", "key_value_segment_ids", "query_positions", "key_value_positions")
WITH_HEADS = ("query", "key", "value", "output", "log_sum_exp")
WITH_HEADS += (*(f"d_{name}" for name in WITH_HEADS), "indices", "entry_weights")
PER_POSITION = (*WITH_HEADS, *PER_TOKEN)  # The arguments and results whose batch-major form begins [B,T] or [B,S].


class Layout(NamedTuple):
    name: str
    swapped_axes: tuple[int, int]  # What turns a batch-major array into it, and back.
    applies_to: tuple[str, ...]

    def __str__(self):
        return self.name

    @property
    def keywords(self):
        return {flag: flag == self.name for flag in ("time_major", "heads_first")}

    def convert(self, name, x):
        """From batch-major, or back. The last word of `name` says which argument or result `x` is like."""
        return x.swapaxes(*self.swapped_axes) if name.split()[-1] in self.applies_to and x is not None else x

    def reorder(self, name, per_axis):
        """The same for a sequence with an entry for each axis, such as a shape."""
        items, (a, b) = list(per_axis), self.swapped_axes
        if name in self.applies_to:
            items[a], items[b] = items[b], items[a]
        return tuple(items)

    def length_axis(self, name):
        return self.reorder(name, range(3)).index(1)


BATCH_MAJOR = Layout("batch_major", (0, 0), ())
TIME_MAJOR = Layout("time_major", (0, 1), PER_POSITION)
HEADS_FIRST = Layout("heads_first", (1, 2), WITH_HEADS)
LAYOUTS = (BATCH_MAJOR, TIME_MAJOR, HEADS_FIRST)


def layout_of(arguments):
    """The layout that a call's keywords ask for."""
    return next((layout for layout in LAYOUTS if arguments.get(layout.name)), BATCH_MAJOR)
