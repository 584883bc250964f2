"""The one error that memprof raises at its users."""


class InputError(ValueError):
    """Bad input. The message is one line that names the cause; commands exit with status 2."""
