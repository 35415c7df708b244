"""Keypoints. MoveNet gives (y, x, score) for COCO's 17 joints, and for each of several people a box and a score too."""

from tflrun.tasks.decoders import landmarks
from tflrun.tasks.decoders.base import Decoding, named
from tflrun.tasks.decoders.skeletons import COCO_BODY

NEEDS = "keypoints [..., K, 3], or the outputs of a YOLO for poses or of a MediaPipe landmark model"
_THRESHOLD = 0.2


def decode(decoding: Decoding) -> bool:
    if landmarks.decode(decoding):
        return True
    for output in decoding.outputs:
        shape = output.stored.shape
        if shape == (1, 6, 56):
            people, scores = output.real[0, :, :51].reshape(6, 17, 3), output.real[0, :, 55]
        elif shape in ((1, 17, 3), (1, 1, 17, 3)) or (decoding.forced and len(shape) > 1 and shape[-1] == 3):
            people = output.real.reshape(-1, *shape[-2:])
            scores = people[..., 2].mean(axis=1)
        else:
            continue
        threshold, count = decoding.threshold(output, _THRESHOLD), people.shape[1]
        labels = decoding.labels_for(output, count) or (COCO_BODY.names if count == 17 else ())
        places = decoding.viewport.points(people[..., 1::-1].astype(float)).round(4).tolist()
        decoding.answer.result["poses"] = [
            {
                "score": score.item(),
                "keypoints": [
                    named(labels, i) | {"x": x, "y": y, "score": person[i, 2].item()} for i, (x, y) in enumerate(points)
                ],
            }
            for person, points, score in zip(people, places, scores)
            if len(people) == 1 or score >= threshold
        ]
        return True
    return False
