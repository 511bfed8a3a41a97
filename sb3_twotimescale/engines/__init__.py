"""How actions and updates are computed. An engine knows operators and optimisers, and no algorithm."""
