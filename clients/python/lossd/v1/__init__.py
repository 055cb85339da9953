"""Stubs that protos/generate makes from protos/lossd/v1."""
