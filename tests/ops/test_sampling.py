"""Small resizes and shuffles whose right values are known without an oracle."""

import numpy as np
import pytest

from cases.base import Recipe
from support import ours
from tools.builder import const


@pytest.mark.parametrize(
    ("rule", "start"),
    [
        ({}, [5, 4.2, 3.4]),
        ({"align_corners": True}, [5, 41 / 9, 37 / 9]),
        ({"half_pixel_centers": True}, [5, 5, 5, 4.2]),
    ],
)
def test_each_sampling_rule_has_its_own_values(rule, start, backend):
    r = Recipe(0)
    content = r.finish(r.op("RESIZE_BILINEAR", [r.x("float32", (1, 2, 2, 1), [5, 1, 1, 5]), const([10, 10])], **rule))
    np.testing.assert_allclose(ours(content, r.feed, backend)[0][0, 0, : len(start), 0], start, 1e-6)


def test_batch_to_space_undoes_space_to_batch_in_one_dimension(backend):
    r, parameters = Recipe(0), [const([2]), const([[2, 2]])]
    folded = r.op("SPACE_TO_BATCH_ND", [r.x("float32", (1, 10, 40)), *parameters])
    middle, back = ours(r.finish([folded, r.op("BATCH_TO_SPACE_ND", [folded, *parameters])]), r.feed, backend)
    assert middle.shape == (2, 7, 40)
    np.testing.assert_array_equal(back, r.feed[0])
