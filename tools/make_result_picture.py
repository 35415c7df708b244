"""Paint models/balloons.jpg and docs/result.png, which adds the answer: `python -m tools.make_result_picture`."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from tflrun.cli import main

ROOT = Path(__file__).parent.parent
SIZE, DETAIL = (440, 300), 4
RED, ORANGE, YELLOW = (222, 40, 48), (250, 130, 30), (250, 200, 36)
BALLOONS = [(80, 150, 36, RED), (165, 160, 28, YELLOW), (248, 98, 46, ORANGE), (340, 160, 32, RED)]
CLOUDS = [(335, 62, 20), (366, 52, 28), (398, 64, 18), (146, 68, 14), (168, 62, 19)]


def painted():
    width, height = (DETAIL * length for length in SIZE)
    sky = np.linspace((112, 164, 228), (176, 208, 244), height)[:, None].repeat(width, axis=1)
    picture = Image.fromarray(sky.astype(np.uint8))
    pen = ImageDraw.Draw(picture)
    for x, y, radius in DETAIL * np.array(CLOUDS):
        pen.ellipse((x - 1.5 * radius, y - radius / 1.5, x + 1.5 * radius, y + radius / 1.5), "white")
    picture = picture.filter(ImageFilter.GaussianBlur(2 * DETAIL))
    pen = ImageDraw.Draw(picture)
    for phase, green in (1, (96, 176, 84)), (4, (56, 148, 62)):
        ridge = [(x, height - 150 + 20 * phase + 55 * np.sin(x / 330 + phase)) for x in range(0, width + 8, 8)]
        pen.polygon([*ridge, (width, height), (0, height)], green)
    for *place, colour in BALLOONS:
        x, y, radius = (DETAIL * number for number in place)
        knot = y + 1.2 * radius
        pen.line([(x + 12 * np.sin(t / 50), knot + t) for t in range(0, 2 * radius, 8)], (90, 96, 110), DETAIL)
        pen.polygon([(x, knot - 16), (x - 20, knot + 20), (x + 20, knot + 20)], colour)
        for step in np.linspace(0, 0.9, 40):
            left, top, own = x - 0.4 * radius * step, y - 0.5 * radius * step, radius * (1 - step)
            shade = tuple(round(0.88 * value + 50 * step) for value in colour)
            pen.ellipse((left - own, top - 1.2 * own, left + own, top + 1.2 * own), shade)
    return picture.resize(SIZE, Image.Resampling.LANCZOS)


if __name__ == "__main__":
    source = ROOT / "models/balloons.jpg"
    painted().save(source, quality=92)
    with TemporaryDirectory() as folder:
        result = Path(folder, "result.png")
        main.main([str(ROOT / "models/balloons.tflite"), str(source), "--output", str(result)], standalone_mode=False)
        both = Image.new("RGB", (2 * SIZE[0] + 8, SIZE[1]), "white")
        both.paste(Image.open(source))
        both.paste(Image.open(result), (SIZE[0] + 8, 0))
    both.save(ROOT / "docs/result.png", optimize=True)
