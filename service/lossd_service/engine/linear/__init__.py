"""A linear model in front of any loss."""
