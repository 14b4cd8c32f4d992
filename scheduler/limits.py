"""Limits on which the front end, the scheduler and the worker must agree."""

AUTO, MAX_GUESSES = -1, 16  # how `lookahead=auto` is stored, and that option's largest value
AHEAD = 64
"""The most positions by which a guess or a draft lies ahead of its request's real window."""
EXPECTED_MATCH, PROMPT_MATCH = 2, 4
"""An answer counts as repeating the text that its client expects, or its prompt, once this many of
its last tokens appear there in a row."""
MOST_ADJUSTED = 128
"""Requests whose logits one pass can adjust. Each needs 8 bytes for every token of the vocabulary.
Any more take turns."""
