"""Ways of choosing actions with a world model."""
