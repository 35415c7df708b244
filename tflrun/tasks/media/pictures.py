"""Pictures as cameras and editors save them, and their way into a model's input and back."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import IO, NamedTuple

import numpy as np
from PIL import ExifTags, Image

from tflrun.core.files import reading
from tflrun.core.limits import enforce
from tflrun.errors import InputError
from tflrun.kernels.spatial.sampling import Sampling

FITS = ("stretch", "crop", "pad")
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
_JPEG = b"\xff\xd8"  # a look for the other formats would import all of Pillow's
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

    def points(self, normalised: np.ndarray) -> np.ndarray:
        """From (x, y) between 0 and 1 over the model's input to pixels of the picture."""
        corner, opposite = np.reshape(self.window, (2, 2))
        return corner + normalised * (opposite - corner)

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
            Image.init()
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


class Letterbox(NamedTuple):
    """How the makers of a family of models pad a picture. They all resize it without antialiasing."""

    fill: int = 0
    centred: bool = True  # if not, it goes to the top left, and its size is rounded down


class Placement(NamedTuple):
    """The part `crop` of a picture is resized to `size`, and put at `corner` of an input that is otherwise `fill`."""

    crop: tuple[float, float, float, float]  # left, top, right, bottom
    size: tuple[int, int]
    corner: tuple[int, int]
    fill: int
    antialiased: bool  # by Pillow's bilinear filter; else by OpenCV's INTER_LINEAR
    viewport: Viewport


def place(source: tuple[int, int], size: tuple[int, int], how: str, letterbox: Letterbox | None = None) -> Placement:
    """Where a picture goes in an input. Sizes are (width, height). Cropping keeps the middle."""
    (width, height), ratios = source, (size[0] / source[0], size[1] / source[1])
    if how != "pad":
        x, y = (max(own - new / max(ratios), 0) / 2 if how == "crop" else 0 for own, new in zip(source, size))
        window = x, y, width - x, height - y
        return Placement(window, size, (0, 0), 0, True, Viewport(source, window))
    (fill, centred), ratio = letterbox or Letterbox(), min(ratios)
    across, down = (max(round(length * ratio) if centred else int(length * ratio), 1) for length in source)
    left, top = ((size[0] - across) // 2, (size[1] - down) // 2) if centred else (0, 0)
    x, y = (width / across, height / down) if centred else (1 / ratio, 1 / ratio)  # as YOLOX maps its boxes back
    viewport = Viewport(source, (-left * x, -top * y, (size[0] - left) * x, (size[1] - top) * y))
    return Placement((0, 0, width, height), (across, down), (left, top), fill, letterbox is None, viewport)


def fit(
    picture: Image.Image, size: tuple[int, int], channels: int, how: str, letterbox: Letterbox | None = None
) -> tuple[np.ndarray, Viewport]:
    """The pixels as [height, width, channels]."""
    mode, placement = "RGB" if channels == 3 else "L", place(picture.size, size, how, letterbox)
    picture = picture if picture.mode == mode else picture.convert(mode)
    (width, height), (left, top) = placement.size, placement.corner
    if placement.antialiased:
        pixels = np.atleast_3d(np.asarray(picture.resize(placement.size, Image.Resampling.BILINEAR, placement.crop)))
    else:
        pixels = _interpolated(np.atleast_3d(np.asarray(picture)), width, height)
    if placement.size == size:
        return pixels, placement.viewport
    padded = np.full((size[1], size[0], channels), placement.fill, np.uint8)
    padded[top : top + height, left : left + width] = pixels
    return padded, placement.viewport


def _interpolated(pixels: np.ndarray, width: int, height: int) -> np.ndarray:
    """OpenCV's INTER_LINEAR, bit for bit. One level of difference can make another of two near-equal boxes win."""
    rows, columns, channels = pixels.shape
    if (columns, rows) == (width, height):
        return pixels
    across = [
        ((i[:, None] * channels + np.arange(channels)).ravel(), weights.repeat(channels))
        for i, weights in Sampling(columns, width).opencv_taps(True)
    ]
    total = np.full((height, width * channels), 2, np.int32)
    for i, down in Sampling(rows, height).opencv_taps(False):
        lines = pixels[i].reshape(height, -1)
        left, right = (lines.take(places, axis=1) * weights for places, weights in across)
        total += (left + right >> 4) * down[:, None] >> 16
    return (total >> 2).astype(np.uint8).reshape(height, width, channels)
