"""The base of every protocol's request bodies."""

from itertools import islice
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, GetCoreSchemaHandler, model_validator

from jaxmm.chat.nesting import levels
from jaxmm.errors import RequestError
from jaxmm_serving.json_decoding import MAX_DEPTH, TOO_DEEP

# Options that are not implemented. Each has the values that ask for nothing, and so are accepted.
type Unsupported = dict[str, tuple[Any, ...]]


def _stop_at_first_error(schema: Any) -> None:
    """Only the first is reported, and a million wrong items would make gigabytes of errors."""
    if isinstance(schema, dict):
        if schema.get("type") in ("list", "dict"):
            schema["fail_fast"] = True
        schema = list(schema.values())
    if isinstance(schema, list | tuple):
        for part in schema:
            _stop_at_first_error(part)


class Body(BaseModel):
    """An unknown field is accepted and logged. A known one that is not implemented is refused."""

    model_config = ConfigDict(extra="allow")
    unsupported: ClassVar[Unsupported] = {}

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> Any:
        schema = handler(source)
        _stop_at_first_error(handler.resolve_ref_schema(schema))
        return schema

    @model_validator(mode="before")
    @classmethod
    def _check_depth(cls, given: Any) -> Any:
        if any(islice(levels(given), MAX_DEPTH, None)):
            raise ValueError(TOO_DEEP.removesuffix("."))
        return given

    def refuse_unsupported(self) -> None:
        for name, value in (self.model_extra or {}).items():
            if value is None or name not in self.unsupported:
                continue
            if value not in self.unsupported[name]:
                raise RequestError(f"jaxmm does not support the option {name}.")

    def given(self, *names: str) -> dict[str, Any]:
        """The named fields that are not None."""
        values = {name: getattr(self, name) for name in names}
        return {name: value for name, value in values.items() if value is not None}


class ModelBody(Body):
    """A body that may name the model, and say how urgent it is."""

    model: str | None = None
    priority: int | None = None
