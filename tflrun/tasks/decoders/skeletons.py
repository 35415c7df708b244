"""The sets of keypoints that models share: their names, and the lines that join them. Left is the subject's left."""

from typing import NamedTuple


class Skeleton(NamedTuple):
    names: tuple[str, ...]
    chains: tuple[tuple[int, ...], ...]  # each is a line through these keypoints


def _paired(*joints: str) -> tuple[str, ...]:
    return tuple(f"{side} {joint}" for joint in joints for side in ("left", "right"))


_LIMBS = ("shoulder", "elbow", "wrist"), ("hip", "knee", "ankle")
COCO_BODY = Skeleton(
    ("nose", *_paired("eye", "ear", *_LIMBS[0], *_LIMBS[1])),
    ((3, 1, 0, 2, 4), (5, 6), (11, 12), (9, 7, 5, 11, 13, 15), (10, 8, 6, 12, 14, 16)),
)
BLAZE_BODY = Skeleton(
    (
        "nose",
        *(f"{side} eye{part}" for side in ("left", "right") for part in (" inner", "", " outer")),
        *_paired("ear", "mouth", *_LIMBS[0], "pinky", "index", "thumb", *_LIMBS[1], "heel", "foot index"),
    ),
    (
        (7, 3, 2, 1, 0, 4, 5, 6, 8),
        *((9, 10), (11, 12), (23, 24), (15, 21), (16, 22)),
        (15, 19, 17, 15, 13, 11, 23, 25, 27, 29, 31, 27),
        (16, 20, 18, 16, 14, 12, 24, 26, 28, 30, 32, 28),
    ),
)
HAND = Skeleton(
    (
        "wrist",
        *(f"thumb {joint}" for joint in ("cmc", "mcp", "ip", "tip")),
        *(f"{finger} {x}" for finger in ("index", "middle", "ring", "pinky") for x in ("mcp", "pip", "dip", "tip")),
    ),
    ((1, 0, 5, 9, 13, 17, 0), *(tuple(range(first, first + 4)) for first in range(1, 21, 4))),
)
_CONTOURS = """
10 338 297 332 284 251 389 356 454 323 361 288 397 365 379 378 400 377 152
152 148 176 149 150 136 172 58 132 93 234 127 162 21 54 103 67 109 10
61 146 91 181 84 17 314 405 321 375 291 409 270 269 267 0 37 39 40 185 61
78 95 88 178 87 14 317 402 318 324 308 415 310 311 312 13 82 81 80 191 78
263 249 390 373 374 380 381 382 362 398 384 385 386 387 388 466 263
33 7 163 144 145 153 154 155 133 173 157 158 159 160 161 246 33
276 283 282 295 285 336 296 334 293 300
46 53 52 65 55 107 66 105 63 70
"""  # of MediaPipe's face mesh: the outline in two halves, the lips, the eyes and the eyebrows
FACE = Skeleton(("",) * 468, tuple(tuple(map(int, line.split())) for line in _CONTOURS.strip().splitlines()))
FACE_WITH_IRISES = Skeleton(("",) * 478, (*FACE.chains, (469, 470, 471, 472, 469), (474, 475, 476, 477, 474)))
BY_COUNT = {len(x.names): x for x in (COCO_BODY, BLAZE_BODY, HAND, FACE, FACE_WITH_IRISES)}
