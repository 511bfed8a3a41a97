import math

import pytest
import torch as th

from sb3_twotimescale.projection import shrink_factor


@pytest.mark.parametrize(
    ("norm", "radius", "factor"), [(0.0, 2.0, 1), (1.0, 2.0, 1), (2.0, 2.0, 1), (8.0, 2.0, 0.25), (8.0, math.inf, 1)]
)
def test_inside_on_and_outside_the_ball(norm, radius, factor):
    assert shrink_factor(norm, radius) == factor
    assert shrink_factor(th.tensor(norm), th.tensor(radius)) == factor
