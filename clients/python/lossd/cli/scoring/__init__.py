"""From a file's columns to each row's loss: what `eval` and `compare` share."""
