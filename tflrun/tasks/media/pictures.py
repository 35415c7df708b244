"""Pictures as cameras and editors save them, and their way into a model's input and back."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from importlib import import_module
from typing import IO, NamedTuple

import numpy as np
from PIL import ExifTags, Image

from tflrun.core.files import reading
from tflrun.core.limits import enforce
from tflrun.errors import InputError
from tflrun.kernels.spatial.sampling import Sampling, Taps

FITS = ("stretch", "crop", "pad")
_GREY = 114  # YOLO's padding
_FORMATS = (
    "JPEG",
    "PNG",
    "BMP",
    "GIF",
    "PPM",
    "WEBP",
    "TIFF",
    "AVIF",
)  # not all of Pillow's: some start other programs
ANIMATED = ("GIF", "PNG", "WEBP", "AVIF")  # in other formats, further frames are pages or previews
_PLUGINS = {"WEBP": "WebP", "TIFF": "Tiff", "AVIF": "Avif"}  # those that `Image.preinit` leaves out
_JPEG = b"\xff\xd8"  # the most common picture, which needs no look at other formats
_UPRIGHT = {  # by EXIF's orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True)
class Viewport:
    """The size of a picture, and the part of its plane that a model saw, in the picture's pixels."""

    size: tuple[int, int]
    window: tuple[float, float, float, float]  # left, top, right, bottom
    angle: float = (
        0  # in radians, by which the window is then turned clockwise about its middle. Only `points` minds it.
    )

    def points(self, normalised: np.ndarray) -> np.ndarray:
        """From (x, y) between 0 and 1 over the model's input to pixels of the picture."""
        corner, opposite = np.reshape(self.window, (2, 2))
        if not self.angle:
            return corner + normalised * (opposite - corner)
        cos, sin = np.cos(self.angle), np.sin(self.angle)
        return (corner + opposite) / 2 + (normalised - 0.5) * (opposite - corner) @ [[cos, sin], [-sin, cos]]

    def cells(self, axis: int, count: int) -> np.ndarray:
        """For each column (axis 0) or row of the picture, which of `count` in the window it is; -1 outside."""
        start, end = self.window[axis::2]
        cells = np.floor((np.arange(self.size[axis]) + 0.5 - start) / (end - start) * count).astype(int)
        return np.where((cells >= 0) & (cells < count), cells, -1)

    def covered(self, axis: int, count: int) -> slice:
        """Which of the window's `count` columns (axis 0) or rows show the picture and not padding."""
        start, end = self.window[axis::2]
        first, last = (round((edge - start) / (end - start) * count) for edge in (0, self.size[axis]))
        first = min(max(first, 0), count - 1)
        return slice(first, max(last, first + 1))


def opened(file: IO[bytes], formats: Sequence[str] = _FORMATS) -> Image.Image | None:
    """Not by `Image.open`, whose pixel limit is lower than ours and can only be changed for the whole process."""
    Image.preinit()
    _, start, _ = file.seek(0), file.read(16), file.seek(0)
    for name in formats:
        if name not in Image.OPEN:
            import_module(f"PIL.{_PLUGINS[name]}ImagePlugin")  # `Image.init` would import some forty
        factory, accepts = Image.OPEN[name]
        if accepts and accepts(start) is True:
            return factory(file, "")
    return None


def read(file: IO[bytes], what: str) -> Image.Image | None:
    """Its first frame, `flattened`. None if it is no picture."""
    with reading(f"{what} as a picture"):
        return (picture := opened(file)) and flattened(picture, what)


def is_animation(file: IO[bytes]) -> bool:
    """For a file that `read` has taken."""
    try:
        file.seek(0)
        return file.read(2) != _JPEG and getattr(opened(file, ANIMATED), "is_animated", False)
    except Exception:  # its second frame is damaged
        return True


def flattened(picture: Image.Image, what: str) -> Image.Image:
    """Upright, as 8-bit RGB or L, with white behind what is transparent."""
    enforce("picture_pixels", picture.width * picture.height, what + " has {} pixels")
    picture.load()
    wide = picture.mode == "F" or (picture.mode, picture.format) == ("I", "TIFF")
    picture = _upright(picture)
    if picture.mode[0] in "IF":  # Pillow would clip these to 255 rather than scale them
        if wide:
            raise InputError(f"{what} has signed or 32-bit values, in no known range; give a .npy file")
        values = np.asarray(picture)
        shown = np.where(values == picture.info.get("transparency", -1), 255, values >> 8)
        return Image.fromarray(shown.astype(np.uint8))
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture if picture.mode in ("RGB", "L") else picture.convert("RGB")


def frame(given: object) -> np.ndarray:
    """A caller's picture or array as uint8 [height, width, 3]. An array may also be grey, or have alpha."""
    if isinstance(given, Image.Image):
        with reading("the picture"):
            pixels = np.asarray(flattened(given, "the picture").convert("RGB"))
    else:
        pixels = np.asarray(given)
    if pixels.dtype != np.uint8 or pixels.ndim < 2 or pixels.shape[2:] not in ((), (1,), (3,), (4,)) or not pixels.size:
        found = f"{pixels.dtype.name}{list(pixels.shape)}" if pixels.ndim else type(given).__name__
        raise InputError(f"a frame must be a Pillow picture or RGB as uint8[height, width, 3], not {found}")
    if pixels.shape[2:] == (3,):
        return pixels
    return frame(Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels))


def _upright(picture: Image.Image) -> Image.Image:
    """Not by `ImageOps.exif_transpose`, which writes all tags anew and fails on those that cameras mistype."""
    try:
        transposition = _UPRIGHT.get(picture.getexif().get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, ValueError, struct.error):  # viewers, too, show a picture whose tags are damaged
        return picture
    return picture if transposition is None else picture.transpose(transposition)


class Letterbox(Enum):
    """How the makers of a family of models pad a picture. They all resize it with OpenCV, without antialiasing."""

    CENTRED = auto()  # on grey
    TOP_LEFT = auto()  # on grey, with its size rounded down
    WARPED = auto()  # centred on black, and not aligned with the input's pixels


class Placement(NamedTuple):
    """The part `crop` of a picture is resized to `size`, and put at `corner` of an input that is otherwise `fill`."""

    crop: tuple[float, float, float, float]  # left, top, right, bottom
    size: tuple[int, int]
    corner: tuple[int, int]
    fill: int
    taps: tuple[Taps, Taps] | None  # across and down, for OpenCV's interpolation; None for Pillow's bilinear filter
    viewport: Viewport


def place(source: tuple[int, int], size: tuple[int, int], how: str, letterbox: Letterbox | None = None) -> Placement:
    """Where a picture goes in an input. Sizes are (width, height). Cropping keeps the middle."""
    (width, height), ratios = source, (size[0] / source[0], size[1] / source[1])
    if how != "pad":
        x, y = (max(own - new / max(ratios), 0) / 2 if how == "crop" else 0 for own, new in zip(source, size))
        window = x, y, width - x, height - y
        return Placement(window, size, (0, 0), 0, None, Viewport(source, window))
    whole, ratio, centred = (0, 0, width, height), min(ratios), letterbox != Letterbox.TOP_LEFT
    if letterbox == Letterbox.WARPED:
        x, y = ((own - new / ratio) / 2 for own, new in zip(source, size))
        taps = Sampling(width, size[0]).warp_taps(x, width - x), Sampling(height, size[1]).warp_taps(y, height - y)
        return Placement(whole, size, (0, 0), 0, taps, Viewport(source, (x, y, width - x, height - y)))
    across, down = (max(round(length * ratio) if centred else int(length * ratio), 1) for length in source)
    left, top = ((size[0] - across) // 2, (size[1] - down) // 2) if centred else (0, 0)
    x, y = (width / across, height / down) if centred else (1 / ratio, 1 / ratio)  # as YOLOX maps its boxes back
    viewport = Viewport(source, (-left * x, -top * y, (size[0] - left) * x, (size[1] - top) * y))
    if letterbox is None:
        return Placement(whole, (across, down), (left, top), 0, None, viewport)
    taps = Sampling(width, across).opencv_taps(True), Sampling(height, down).opencv_taps(False)
    return Placement(whole, (across, down), (left, top), _GREY, taps, viewport)


def fit(
    picture: Image.Image, size: tuple[int, int], channels: int, how: str, letterbox: Letterbox | None = None
) -> tuple[np.ndarray, Viewport]:
    """The pixels as [height, width, channels]."""
    mode, placement = "RGB" if channels == 3 else "L", place(picture.size, size, how, letterbox)
    picture = picture if picture.mode == mode else picture.convert(mode)
    (width, height), (left, top) = placement.size, placement.corner
    if placement.taps:
        pixels = _interpolated(np.atleast_3d(np.asarray(picture)), *placement.taps)
    else:
        pixels = np.atleast_3d(np.asarray(picture.resize(placement.size, Image.Resampling.BILINEAR, placement.crop)))
    if placement.size == size:
        return pixels, placement.viewport
    padded = np.full((size[1], size[0], channels), placement.fill, np.uint8)
    padded[top : top + height, left : left + width] = pixels
    return padded, placement.viewport


def _interpolated(pixels: np.ndarray, across: Taps, down: Taps) -> np.ndarray:
    """OpenCV's arithmetic, bit for bit. One level of difference can make another of two near-equal boxes win."""
    height, width, channels = len(down[0][0]), len(across[0][0]), pixels.shape[2]
    across = [((i[:, None] * channels + np.arange(channels)).ravel(), w.repeat(channels)) for i, w in across]
    total = np.full((height, width * channels), 2, np.int32)
    for rows, share in down:
        lines = pixels[rows].reshape(height, -1)
        left, right = (lines.take(places, axis=1) * weights for places, weights in across)
        total += (left + right >> 4) * share[:, None] >> 16
    return (total >> 2).astype(np.uint8).reshape(height, width, channels)


def warped(pixels: np.ndarray, viewport: Viewport, size: tuple[int, int]) -> np.ndarray:
    """The viewport's window at this size, sampled as MediaPipe does: bilinear, from corners, repeating the edges."""
    grid = np.stack(np.meshgrid(*(np.arange(length) / length for length in size)), axis=2)
    last = np.subtract(viewport.size, 1)
    fraction, low = np.modf(np.clip(np.rint(32 * viewport.points(grid)) / 32, 0, last).astype(np.float32))
    (left, top), (right, bottom) = (np.moveaxis(np.minimum(low + step, last).astype(int), 2, 0) for step in (0, 1))
    across, down = fraction[..., :1], fraction[..., 1:]
    upper, lower = (pixels[row, left] * (1 - across) + pixels[row, right] * across for row in (top, bottom))
    return (upper * (1 - down) + lower * down + 0.5).astype(np.uint8)
