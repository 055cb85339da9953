"""Minimises J = L + R over a linear model, knowing the loss only by its derivatives."""
