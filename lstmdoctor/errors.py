"""The ways in which an examination, or a part of one, can stop."""


class InputError(Exception):
    """Input that cannot be examined. The message names the cause, and the command exits with 2."""


class NoRecurrentLayer(InputError):
    """A readable checkpoint with nothing to examine. Folder searches list it and go on."""


class Unavailable(Exception):
    """A measurement is not to be had. The rules that need it are skipped with this reason."""
