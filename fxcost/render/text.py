"""Names from the user's model as text that cannot act on a terminal."""


def printable(text: str) -> str:
    """Control characters are spelt out."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
