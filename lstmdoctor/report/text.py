"""Keeps users' text from acting as anything but text."""


def plain(text: str) -> str:
    """Spells out control and direction characters, which could drive a terminal or break XML."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
