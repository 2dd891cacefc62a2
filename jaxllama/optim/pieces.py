"""Updates a state that is offloaded a few layers at a time: one piece comes in while another goes back."""

import functools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from jaxllama.optim import adam8bit, groups, muon
from jaxllama.optim.groups import Group, Optimizer, UpdateControls, Updated, owner
from jaxllama.optim.optimizers import Spec
from jaxllama.optim.stochastic_rounding import PERIOD
from jaxllama.parallel import offload

_PIECES = 64  # the first and the last overlap with nothing, but each lengthens compilation
_SMALLEST_BYTES = 2**27
# Another link might treat a weight by what it finds in other layers or weights, so it gets its whole group.
_SEPARABLE = (groups.clip, groups.adam, groups.decay, adam8bit.create)


class Piece(NamedTuple):
    group: int
    names: tuple[str, ...]
    part: range | None  # of the layers, or of a table's rows; None for whole arrays
    size: int  # of a device's share, the bytes that come from the host at once
    is_paced: bool = True  # or the compiler decides when each array comes


def cut(optimizer: Optimizer, hosted: Mapping[str, int], divisible: Collection[str], devices: int) -> list[Piece]:
    """`hosted` has each weight's bytes. The weights take turns, since one array cannot be read while it is written."""
    target = max(sum(hosted.values()) / _PIECES, _SMALLEST_BYTES)
    # Muon deals its matrices out to the devices, and a piece would have too few to go round.
    separable = (*_SEPARABLE, muon.create) if devices == 1 else _SEPARABLE

    def of_weight(name: str, spec: Spec) -> Iterator[tuple[range | None, int]]:
        length, unit = spec.shape[0], 1 if spec.axes[0] == "layers" else PERIOD
        if name not in divisible:
            yield None, hosted[name]
            return
        parts = max(2, round(hosted[name] / target))  # XLA overlaps the transfer of a part, but not of a whole
        count = unit * math.ceil(length / unit / parts)
        for part in (range(length)[first : first + count] for first in range(0, length, count)):
            yield part, hosted[name] * len(part) // length

    def of_group(number: int, group: Group) -> Iterator[tuple[float, Piece]]:
        if not all(getattr(link, "func", link) in separable for link in group.links.values()):
            largest = max((hosted[name] for name in group.specs), default=0)
            yield -1, Piece(number, tuple(group.specs), None, largest, is_paced=False)
            return
        large = {name: spec for name, spec in group.specs.items() if hosted[name] > target / 2}
        rest = tuple(name for name in group.specs if name not in large)
        yield -1, Piece(number, rest, None, sum(hosted[name] for name in rest))
        for name, spec in large.items():
            for part, size in of_weight(name, spec):
                yield part.start / spec.shape[0] if part else -1, Piece(number, (name,), part, size)

    placed = (pair for number, group in enumerate(optimizer.groups) for pair in of_group(number, group))
    return [piece for _, piece in sorted(placed, key=lambda pair: pair[0])]


@dataclass(frozen=True)
class InPieces(Optimizer):
    pieces: Sequence[Piece]

    def apply(self, old: Updated, gradients: dict[str, Any], controls: UpdateControls) -> Updated:
        new = dict(jax.tree.leaves_with_path(old))
        by_weight = [path for path in new if owner(path, gradients)]
        updates = [jax.jit(Optimizer([group]).apply) for group in self.groups]  # so that equal pieces are traced once
        controls, after = controls._replace(after=None), (controls.grad_norm, controls.after)

        def read(piece: Piece) -> Updated:
            def of_array(path: tuple[Any, ...], counter: jax.Array) -> jax.Array:
                return _cut_out(piece, new[path]) if path in by_weight else counter

            return jax.tree.map_with_path(of_array, self.share(old, self.groups[piece.group], piece.names))

        def update(piece: Piece, arrived: Updated) -> Updated:
            own = {name: _cut_out(piece, gradients[name]) for name in piece.names}
            return updates[piece.group](arrived, own, controls)

        def write(piece: Piece, updated: Updated) -> None:
            for path, values in jax.tree.leaves_with_path(updated):
                if piece.part and path in by_weight:
                    new[path] = offload.write(new[path], piece.part.start, values)
                else:
                    new[path] = offload.placed_like(values, new[path])

        # Between two barriers, one piece is written, the next is updated, and the one after that is read.
        arrived = updated = None
        queue = [None, None, *(piece for piece in self.pieces if piece.is_paced), None, None]
        for leaving, present, coming in zip(queue, queue[1:], queue[2:], strict=False):
            held = {path: new[path] for path in by_weight}
            arrays, arrived, updated, after = jax.lax.optimization_barrier(([*held.values()], arrived, updated, after))
            new.update(zip(held, arrays, strict=True))
            if leaving:
                write(leaving, updated)
            updated, arrived = present and update(present, arrived), coming and read(coming)
        # Or kernels would work on the host's arrays, and XLA would first make a second copy of each there.
        apart = functools.partial(jax.tree.map, jax.lax.optimization_barrier)
        for piece in (piece for piece in self.pieces if not piece.is_paced):
            write(piece, apart(update(piece, apart(read(piece)))))
        return jax.tree.map_with_path(lambda path, _: new[path], old)


def _cut_out(piece: Piece, array: jax.Array) -> jax.Array:
    return offload.read(array, piece.part.start, len(piece.part)) if piece.part else offload.fetch(array)
