"""Value learning with a slow target: Algorithms 1 and 2 of the bilevel paper."""
