"""The words with which a trace explains its marks, phases and policies."""

# A short name and a meaning for each mark. Where a position has several, the first one shows.
MARKS = {
    "past": ("past the end", "It lies after the end token or the length limit, and is dropped."),
    "remasked": ("masked again", "The policy no longer trusts the token, and takes it back."),
    "rejected": ("rejected draft", "Verification refused this draft."),
    "replacement": ("kept instead", "The verifier's own token takes the rejected draft's place."),
    "discarded": ("discarded draft", "It follows a rejected draft, so it stays a mask."),
    "accepted": ("accepted draft", "Verification agreed with this draft, and it is kept."),
    "draft": ("draft", "It is only a proposal, which the next pass will verify."),
    "edited": ("edited", "A more confident prediction replaced the token that stood here."),
    "seed": ("seed", "DiCo wrote it in this step, far from the step's other seeds."),
    "written": ("just written", "This step put the token in place of a mask."),
    "shadowed": (
        "checked from a mask",
        "A shadow row, which is a mask that cannot see the token, predicted the position again.",
    ),
    "anchor": ("anchor", "Its prediction held still, so ASRD trusts it and steers by it."),
    "pending": ("may still change", "It is written, but the policy may yet take it back."),
    "cluster": ("cluster", "It is in a run of likely positions that DiCo fills together."),
    "part": ("part of a character", "The token holds only some of a character's bytes."),
    "end": ("end token", "The model says that the answer ends here."),
}
OWN_MARK = "The policy highlights these positions."

PHASES = {
    "divide": "DiCo writes a few seeds far apart, and grows clusters round them.",
    "conquer": "DiCo fills the confident masks inside each cluster, all at once.",
    "finalize": "DiCo fills the remaining masks whose best token is well ahead of the next.",
    "verify": "S2D2 spends this pass on checking its drafts from left to right.",
}
OWN_PHASE = "The policy gives this name to some of its steps."

POLICIES = {
    "fixed": "It writes the same number of tokens in every step.",
    "threshold": "It writes every token whose confidence is above a threshold.",
    "asrd": "It writes confident tokens, checks them again, and masks those that no longer fit.",
    "dico": "It writes seeds far apart, and then fills the clusters round them.",
    "s2d2": "It drafts a run of tokens, and keeps those that the model confirms left to right.",
}


def explain_mark(mark: str) -> tuple[str, str]:
    return MARKS.get(mark, (mark, OWN_MARK))
