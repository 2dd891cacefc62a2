"""Errors that are explained to the user instead of shown as a traceback."""

from collections.abc import Collection


class UserError(Exception):
    """A wrong config or bad input. The message names the key or file, the cause and the remedy."""


class RunError(Exception):
    """A failure that is understood but is not the input's fault, such as a full disk."""


class Diverged(RunError):
    """The weights can no longer learn."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def require_choice(key: str, value: str, choices: Collection[str]) -> None:
    require(value in choices, f"{key}={value!r} is not known; use one of: {', '.join(choices)}")


def require_at_least(minimum: float, section: str, settings: object, *names: str) -> None:
    for name in names:
        value = getattr(settings, name)
        require(value >= minimum, f"{section}.{name}={value} is too small; use {minimum} or more")


def require_positive(section: str, settings: object, *names: str) -> None:
    for name in names:
        value = getattr(settings, name)
        require(value > 0, f"{section}.{name}={value} is too small; use a value above 0")
