"""From a call's names, shapes and options to its plan. Nothing here reads a tensor's values."""
