"""Sending arrays between the devices along some mesh axes of a `shard_map`, in whichever order those are named."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

MeshAxes = tuple[Hashable, ...]  # Names of mesh axes, the major one first.


@dataclass(frozen=True)
class DeviceGroup:
    """Devices are numbered as a `PartitionSpec` and `lax.axis_index` number them: the first of `axes` is the major one.

    `lax.ppermute` does not: it goes by the mesh's order of axes, whatever order it is given. Only this class calls it.
    """

    axes: MeshAxes
    in_mesh_order: MeshAxes

    @classmethod
    def along(cls, axes: MeshAxes) -> "DeviceGroup":
        return cls(axes, tuple(axis for axis in jax.sharding.get_abstract_mesh().axis_names if axis in axes))

    @property
    def size(self) -> int:
        return lax.axis_size(self.axes)

    def index(self) -> Array:
        """This device's number.

        Beside axes that are not manual, `lax.axis_index` is a `PartitionId` in a nested `shard_map`, which XLA's
        partitioner refuses in some programs. There an all-to-all of the numbers gives each device its own.
        """
        mesh = jax.sharding.get_abstract_mesh()
        if all(size == 1 or axis in mesh.manual_axes for axis, size in mesh.shape.items()):
            return lax.axis_index(self.axes)
        return lax.all_to_all(jnp.arange(self.size, dtype=jnp.int32), self.axes, 0, 0, tiled=True)[0]

    def permute(self, x: Array, pairs: Iterable[tuple[int, int]]) -> Array:
        """Sends `x` from the first device of each pair to the second."""
        by_mesh = np.arange(self.size).reshape([lax.axis_size(axis) for axis in self.in_mesh_order])
        number = by_mesh.transpose([self.in_mesh_order.index(axis) for axis in self.axes]).ravel().tolist()
        return lax.ppermute(x, self.in_mesh_order, [(number[source], number[target]) for source, target in pairs])

    def shift(self, x: Array, distance: int) -> Array:
        """The `x` of the device `distance` places back, counting round the group."""
        if distance % self.size == 0:
            return x
        return self.permute(x, ((device, (device + distance) % self.size) for device in range(self.size)))
