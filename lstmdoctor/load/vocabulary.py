"""Reads `--vocab`: JSON, as a list of tokens or a mapping either way, or text with one token a line."""

import json
from pathlib import Path

from lstmdoctor.errors import InputError


def read_vocabulary(path: Path) -> list[str]:
    try:
        text = path.read_text(encoding="utf-8-sig")
        if path.suffix.lower() != ".json":
            return text.removesuffix("\n").split("\n")
        content = json.loads(text)
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(
            f"cannot read the vocabulary {path}: {getattr(error, 'strerror', None) or error}"
        ) from None
    if isinstance(content, list):
        return [str(token) for token in content]
    if isinstance(content, dict):
        if all(isinstance(value, int) for value in content.values()):
            content = {str(index): token for token, index in content.items()}
        if all(key.isdecimal() and len(key) < 8 for key in content):
            return [
                str(content.get(str(index), index)) for index in range(max(map(int, content), default=-1) + 1)
            ]
    raise InputError(f"{path} must hold a list of tokens, or a mapping between tokens and ids")
