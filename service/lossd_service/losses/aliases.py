"""Other libraries' names for our losses and fields. They are never accepted, only pointed to ours."""

# Keys are in lower case with no punctuation.
LOSS_ALIASES = {"logloss": "binary_cross_entropy"}

FIELD_ALIASES = {"ignore_label": "ignore_index", "loss_weight": "scale"}
