"""Errors that a user can mend: what is wrong, where, and what to do."""


class HcmError(Exception):
    """A failure whose message is complete without a traceback."""

    def __init__(self, cause: str, remedy: str = "", where: object = None) -> None:
        super().__init__(cause, remedy, where)
        self.cause, self.remedy, self.where = cause, remedy, where

    def __str__(self) -> str:
        place = "" if self.where is None else f"{self.where}: "
        return f"{place}{self.cause} {self.remedy}".rstrip()


class UsageError(HcmError):
    """The options contradict each other or the model."""


class NoWafersError(HcmError):
    """The logs hold no wafers, or none that the history has not seen."""
