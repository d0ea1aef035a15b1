"""vLLM's error bodies."""

from http import HTTPStatus
from typing import Any

KINDS = {400: "BadRequestError", 404: "NotFoundError", 500: "InternalServerError", 503: "ServiceUnavailableError"}


class ApiError(Exception):
    """An answer other than 200."""

    def __init__(self, status: int, message: str, param: str | None = None, kind: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param = status, param
        self.kind = kind or KINDS.get(status) or HTTPStatus(status).phrase

    def body(self) -> dict[str, Any]:
        message = str(self)[:1000]  # it may quote the request
        return {"error": {"message": message, "type": self.kind, "param": self.param, "code": self.status}}
