"""The bodies of requests. A field is honoured, or cannot change the answer, or is refused."""

import codecs
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from mtf_lib.decoding.row_choice import MAX_RIVALS
from mtf_lib.jobs.sampling.requests import MAX_NEW_TOKENS, MAX_STOPS
from mtf_lib.serving.errors import ApiError
from mtf_lib.system.errors import suggest

MAX_CHOICES = 128
MAX_STOP_LENGTH = 256
# These label a request, or say how to bill or store it.
_WITHOUT_EFFECT = {"user", "metadata", "store", "service_tier", "safety_identifier"}
_WITHOUT_EFFECT |= {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
# What we lack, each with the values that ask for nothing. Null never does.
_LACKING: dict[str, tuple[Any, ...]] = {
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
    "repetition_penalty": (1,),
    "min_p": (0,),
    "logit_bias": ({},),
    "suffix": ("",),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "functions": ([],),
    "function_call": ("none",),
    **dict.fromkeys(["audio", "prediction", "reasoning_effort", "verbosity"], ()),
    **dict.fromkeys(["moderation", "web_search_options"], ()),
}

Ids = Annotated[list[Annotated[int, Field(ge=0)]], Field(fail_fast=True)]
Rivals = Annotated[int, Field(ge=0, le=MAX_RIVALS)]
NewTokens = Annotated[int, Field(ge=0, le=MAX_NEW_TOKENS)]
Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
BodyT = TypeVar("BodyT", bound="Body")


class Body(BaseModel):
    """A JSON object, in which null stands for a field's default."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, extra="ignore")
    lacking: ClassVar[dict[str, tuple[Any, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _given_fields(cls, fields: Any) -> Any:
        """The fields that are not null. Refuses any that would otherwise be passed over."""
        if not isinstance(fields, dict):
            return fields
        given = {name: x for name, x in fields.items() if x is not None}
        for name in sorted(given.keys() - cls.model_fields.keys() - _WITHOUT_EFFECT):
            if name not in cls.lacking:
                name = name[:80]
                message = f"There is no field '{name}'.{suggest(name, cls.model_fields)}"
                raise ApiError(message, name, "unknown_parameter")
            if given[name] not in cls.lacking[name]:
                raise unsupported(name)
        return given

    @classmethod
    def parse(cls: type[BodyT], content: bytes) -> BodyT:
        """Reads and checks a request's body."""
        try:
            return cls.model_validate_json(content.removeprefix(codecs.BOM_UTF8))
        except ValidationError as error:
            first = error.errors()[0]
            if not first["loc"]:
                raise ApiError(f"The body must be a JSON object. {first['msg']}.") from None
            name = str(first["loc"][0])
            forms = cls.model_fields[name].description if first["type"] != "missing" else None
            problem = f"It must be {forms}" if forms else first["msg"]
            raise ApiError(f"Invalid '{name}'. {problem}.", name, "invalid_value") from None


def unsupported(name: str, what: str | None = None) -> ApiError:
    """The refusal of a field that would change the answer. `what` names the value, if one does."""
    message = f"This server does not support {what or repr(name)}, which would change the answer."
    return ApiError(message, name, "unsupported_parameter")


class StreamOptions(Body):
    include_usage: bool = False
    include_obfuscation: bool = False


class GenerationBody(Body):
    """What both kinds of completion take. OpenAI's API lacks the last three."""

    lacking = _LACKING

    model: str | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    max_tokens: NewTokens | None = None
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=MAX_STOPS)] = Field(
        [], description=f"a text of up to {MAX_STOP_LENGTH} characters, or up to {MAX_STOPS} such"
    )
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] = 0
    ignore_eos: bool = False
    return_token_ids: bool = False


class CompletionBody(GenerationBody):
    """A request to /v1/completions."""

    prompt: (
        str
        | Ids
        | Annotated[list[str], Field(fail_fast=True)]
        | Annotated[list[Ids], Field(fail_fast=True)]
    ) = Field(description="a text, a list of token ids, or a list of either")
    logprobs: Rivals | None = None
    echo: bool = False
    best_of: int | None = None


class ChatBody(GenerationBody):
    """A request to /v1/chat/completions. `chat_template_kwargs` is not OpenAI's."""

    messages: Annotated[list[dict[str, Any]], Field(min_length=1, fail_fast=True)]
    max_completion_tokens: NewTokens | None = None
    logprobs: bool = False
    top_logprobs: Rivals = 0
    tools: Annotated[list[dict[str, Any]], Field(fail_fast=True)] = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}


class InsideBody(Body):
    """The page's request to look inside the model, for the ids of an answer that it has had."""

    view: Literal["beam", "attention", "experts"]
    prompt_token_ids: Annotated[Ids, Field(min_length=1)]
    token_ids: Ids = []
    is_chat: bool = False
