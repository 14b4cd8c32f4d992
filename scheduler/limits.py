"""How far a request may look ahead. The front end, the scheduler and the worker must agree."""

AUTO, MAX_GUESSES = -1, 16  # for `lookahead`
AHEAD = 64
"""The most positions by which a guess or a draft lies ahead of its request's real window."""
PREDICTION_MATCH, PROMPT_MATCH = 2, 4
"""An answer repeats a text if so many of its last tokens stand together in it."""
