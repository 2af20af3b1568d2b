"""The vectors of one iteration of a sweep, and which column each lane holds."""

from collections.abc import Sequence

from nonlin.kernels.cpu.builder import Builder, Value, indices, word
from nonlin.kernels.cpu.storage import Rounding, Stream


class Group:
    """`count` vectors, starting at `column`.

    Each vector holds consecutive columns, unless every stream is bfloat16. Then vectors come in
    pairs, one for the even columns and one for the odd, which avoids shuffling between lanes.
    """

    def __init__(
        self, builder: Builder, column: Value, lanes: int, count: int, streams: Sequence[Stream]
    ) -> None:
        self.builder, self.lanes = builder, lanes
        self.stride = 2 if count % 2 == 0 and all(stream.has_pairs for stream in streams) else 1
        self.offsets = range(0, lanes * count, lanes * self.stride)
        self.columns = [builder.add(column, word(offset)) for offset in self.offsets]

    def places(self) -> list[Value]:
        """For each vector, the offset of each lane's column from the group's first column."""
        return [
            indices(range(offset + phase, offset + self.lanes * self.stride, self.stride))
            for offset in self.offsets
            for phase in range(self.stride)
        ]

    def load(self, stream: Stream) -> list[Value]:
        if self.stride == 1:
            return [stream.load(self.builder, column, self.lanes) for column in self.columns]
        return [v for c in self.columns for v in stream.load_pairs(self.builder, c, self.lanes)]

    def store(self, stream: Stream, vectors: Sequence[Value], rounding: Rounding) -> None:
        for index, column in enumerate(self.columns):
            if self.stride == 1:
                stream.store(self.builder, column, vectors[index], rounding)
            else:
                even, odd = vectors[2 * index : 2 * index + 2]
                stream.store_pairs(self.builder, column, even, odd, rounding)
