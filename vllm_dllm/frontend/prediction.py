"""OpenAI's `prediction`: text that the client expects most of the answer to repeat."""

from typing import Any

PREDICTION = "prediction"


def predicted_text(prediction: Any) -> str:
    """It takes OpenAI's object, and as a decoding key plain text too."""
    match prediction:
        case str(text) | {"type": "content", "content": str(text)}:
            return text
        case {"type": "content", "content": list(parts)} if all(map(_is_text_part, parts)):
            return "".join(part["text"] for part in parts)
    raise ValueError(
        f'prediction must be text, or {{"type": "content", "content": TEXT}}, '
        f"not {prediction!r:.80}."
    )


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and type(part.get("text")) is str
