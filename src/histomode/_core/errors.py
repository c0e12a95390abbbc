"""The exception for invalid input."""


class InputError(ValueError):
    """An input or option that cannot be used.

    The message is one line that names the actual value, the expected one and what to change.
    """
