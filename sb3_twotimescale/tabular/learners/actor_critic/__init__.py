"""The actor-critics: Tadić's for the long-run average, and the bilevel paper's Algorithm 3."""
