"""The recipe of the bundled checkpoints."""
