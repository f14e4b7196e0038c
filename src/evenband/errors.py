"""The exception for invalid input, and the formatting of errors for users."""


class EvenbandError(ValueError):
    """Invalid input or configuration. The message states the cause and the remedy.

    Examples
    --------
    >>> IntervalRegressor(alpha=90).fit(X, y)
    Traceback (most recent call last):
    evenband.errors.EvenbandError: alpha is 90; it must lie between 0 and 1 (0.1 gives 90%).
    """


def format_error(error: BaseException) -> str:
    """Format an input or system error as a one-line message."""
    if isinstance(error, MemoryError):
        return "There is not enough memory. Use fewer rows or columns."
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}: {error.filename}" if error.filename else error.strerror
    return str(error)
