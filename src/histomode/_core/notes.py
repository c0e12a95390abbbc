"""Notes: messages about a result that is probably right but deserves a check."""

from typing import Self


class Note(str):
    """The text of a note, with a stable identifier for code that needs to find it.

    Parameters
    ----------
    code : str
        A snake_case identifier of the condition, such as ``"too_few_hot_spots"``.
    text : str
        One or two sentences for the user.
    """

    code: str

    def __new__(cls, code: str, text: str) -> Self:
        note = super().__new__(cls, text)
        note.code = code
        return note

    def __getnewargs__(self) -> tuple[str, str]:  # type: ignore[override]
        return self.code, str(self)
