"""How far a request may look ahead. The front end, the scheduler and the worker must agree."""

AUTO, MAX_GUESSES = -1, 16  # how `lookahead=auto` is stored, and that option's largest value
AHEAD = 64
"""The most positions by which a guess or a draft lies ahead of its request's real window."""
PREDICTION_MATCH, PROMPT_MATCH = 2, 4
"""An answer counts as repeating its prediction, or its prompt, once this many of its last tokens
appear there in a row."""
