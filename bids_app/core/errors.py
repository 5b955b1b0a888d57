"""Exceptions that a user can act on, each with its exit code from the draft BIDS execution specification."""


class ParkscanError(Exception):
    """The base class of errors that the command line prints as a message, without a traceback."""

    exit_code = 1


class NotBidsError(ParkscanError):
    """The input directory is not a BIDS dataset."""

    exit_code = 16


class UnknownLevelError(ParkscanError):
    """The analysis level does not exist."""

    exit_code = 17


class EmptySelectionError(ParkscanError):
    """The filters select no data."""

    exit_code = 18


class UsageError(ParkscanError):
    """An option, or a combination of options, is invalid."""

    exit_code = 64


class DataError(ParkscanError):
    """The content of an input is invalid or insufficient."""

    exit_code = 65


class MissingInputError(ParkscanError):
    """An input does not exist or cannot be read."""

    exit_code = 66


class CannotCreateError(ParkscanError):
    """An output cannot be created."""

    exit_code = 73


IO_ERROR_EXIT_CODE = 74
OUT_OF_MEMORY_MESSAGE = "the work ran out of memory, or its process was killed; give it more memory, and run it again"
