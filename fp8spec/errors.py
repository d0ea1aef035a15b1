"""Errors whose message alone tells a user what is wrong."""


class Fp8SpecError(Exception):
    """Bad input or a bad environment. Commands print the message on one line and exit 2."""


class RequestError(Fp8SpecError, ValueError):
    """One request is invalid. The server answers 400 and goes on."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param
