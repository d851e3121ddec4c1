"""Values as the page is told them."""

import numpy as np
import pytest


@pytest.mark.parametrize(("dtype", "largest"), [("i1", 2**8 - 1), ("i8", 2**64 - 1)])
def test_unsigned_integers_keep_every_digit_beside_a_gap(place, dtype, largest):
    place.array(np.array([-1, -2, 3], dtype), attributes={"_Unsigned": "true", "_FillValue": -2})
    assert place.get("catalog", "disk", "?select=:&text").json() == [str(largest), None, "3"]


def test_a_scaled_value_without_axes(place):
    place.array(np.array(3.0), attributes={"scale_factor": 2})
    assert place.get("catalog", "disk", "?select=").body == np.array(6, "<f8").tobytes()
