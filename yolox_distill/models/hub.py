"""Loading other libraries' models by name from the Hugging Face hub."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from yolox_distill.errors import UserError, first_line

_CHATTY = ("transformers", "timm", "huggingface_hub", "httpx")
_NOT_THERE = ("RepositoryNotFoundError", "RevisionNotFoundError", "HFValidationError")
_UNREACHABLE = ("LocalEntryNotFoundError", "OfflineModeIsEnabled", "ConnectError", "ConnectionError", "ConnectTimeout")


@contextmanager
def fetching(name: str) -> Iterator[None]:
    """Around a call that loads the model `name`: keeps the libraries quiet, and turns their errors into one line."""
    loggers = {logger: logger.level for logger in map(logging.getLogger, _CHATTY)}
    try:
        for logger in loggers:
            logger.setLevel(logging.ERROR)
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:  # each library has types of its own, and they change between releases
        raise UserError(f"Cannot load {name}: {_explain(error)}") from error
    finally:
        for logger, level in loggers.items():
            logger.setLevel(level)


def _explain(error: BaseException) -> str:
    causes: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and link not in causes:
        causes.append(link)
        link = link.__cause__ or link.__context__
    kinds = {kind.__name__ for cause in causes for kind in type(cause).__mro__}
    statuses = {getattr(getattr(cause, "response", None), "status_code", None) for cause in causes}
    if kinds.intersection(_NOT_THERE) or statuses & {401, 403, 404}:
        return "the hub has no such model, or it is private. Check the name, or set HF_TOKEN."
    if kinds.intersection(_UNREACHABLE):
        return "it is not in the cache, and the hub cannot be reached. Go online, or copy it into HF_HOME."
    return f"{first_line(error)}. Check the name; the model needs safetensors weights and no code of its own."
