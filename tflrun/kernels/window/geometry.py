"""The geometry of a window that slides over the height and width of an NHWC tensor."""

from dataclasses import dataclass

Pair = tuple[int, int]


@dataclass(frozen=True)
class Window:
    """Each field is (vertical, horizontal). `before` is the padding at the top and on the left."""

    input: Pair = (1, 1)
    output: Pair = (1, 1)
    size: Pair = (1, 1)
    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)
    before: Pair = (0, 0)

    @property
    def taps(self) -> int:
        return self.size[0] * self.size[1]

    @property
    def after(self) -> Pair:
        """How far the last window reaches beyond the input; negative if it stops short."""
        bottom, right = (
            (self.output[i] - 1) * self.stride[i]
            + (self.size[i] - 1) * self.dilation[i]
            + 1
            - self.before[i]
            - self.input[i]
            for i in range(2)
        )
        return bottom, right

    @property
    def pointwise(self) -> bool:
        """Whether each output pixel reads just the input pixel at its own place."""
        return self.taps == 1 and self.input == self.output and self.stride == (1, 1) and self.before == (0, 0)

    def defines(self) -> dict[str, int]:
        """The constants that the macros of `geometry.cl` use."""
        pairs = {"IN": self.input, "OUT": self.output, "SIZE": self.size, "STRIDE": self.stride}
        pairs |= {"DILATION": self.dilation, "BEFORE": self.before}
        defines = {f"{name}_{axis}": pair[i] for name, pair in pairs.items() for i, axis in enumerate("YX")}
        return defines | {"TAPS": self.taps, "PADDED": max(*self.before, *self.after) > 0, "POINTWISE": self.pointwise}
