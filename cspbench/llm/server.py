"""Asks vLLM, llama.cpp or any other OpenAI-compatible server."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from multiprocessing.pool import ThreadPool
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import urlsplit

import openai

from cspbench.errors import RunError, UserError
from cspbench.files import digest
from cspbench.llm.engine import (
    RESUME,
    SERVER_ERROR,
    TOO_LONG,
    Engine,
    Reply,
    Request,
    Sampling,
    Token,
)

KEY_VARIABLE = "OPENAI_API_KEY"
CONCURRENCY = 32
RETRIES = 4
"""The client waits half a second before the first, and twice as long before each next."""
REPLY_SECONDS, CONNECT_SECONDS = 600, 10
SERVER = "The LLM's server"
"""Errors are recorded in results, which are shared, so they do not give its address."""
_TOO_LONG = re.compile(r"(?i)context (length|size|window)|max(imum)?.model.len|too long")


class Server(Engine):
    def __init__(self, address: str) -> None:
        self._url, _, model = address.partition("#")
        _check(self._url)
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        self._client = openai.OpenAI(
            base_url=self._url,
            api_key=self._key or "none",
            max_retries=RETRIES,
            timeout=openai.Timeout(REPLY_SECONDS, connect=CONNECT_SECONDS),
        )
        self._model = model or self._only_model()
        self.name = self._model
        if self._model[0] in "/.~":  # A server started from a file calls its model by that path.
            self.name, self.files = PurePosixPath(self._model).name, digest(self._model)[:16]

    def complete(
        self, requests: Sequence[Request], sampling: Sampling
    ) -> Iterator[tuple[int, Reply]]:
        def numbered(index: int) -> tuple[int, Reply]:
            return index, self._reply(requests[index], sampling)

        # Unlike an executor's threads, these do not keep Ctrl-C waiting for slow replies.
        with ThreadPool(CONCURRENCY) as pool, self._explained():
            yield from pool.imap_unordered(numbered, range(len(requests)))

    def _reply(self, request: Request, sampling: Sampling) -> Reply:
        top = sampling.top_logprobs
        try:
            answer = self._client.chat.completions.create(
                model=self._model,
                messages=[{"role": "user", "content": request.prompt}],
                n=1,
                seed=request.seed,
                temperature=sampling.temperature,
                top_p=sampling.top_p,
                max_tokens=sampling.max_tokens,
                logprobs=True if top else openai.omit,
                top_logprobs=top or openai.omit,
            )
        except openai.BadRequestError as error:
            if _TOO_LONG.search(error.message):
                return Reply(failure=TOO_LONG)
            raise
        except openai.InternalServerError as error:
            return Reply(failure=SERVER_ERROR, complaint=self._quoted(error))
        return _read(answer)

    def _only_model(self) -> str:
        with self._explained():
            client = self._client.with_options(max_retries=1, timeout=CONNECT_SECONDS)
            names = [model.id for model in client.models.list()]
        if len(names) != 1:
            raise UserError(
                f"{self._url} serves {', '.join(names[:10]) or 'no model'}. "
                f"Name one, as in --llm '{self._url}#MODEL'."
            )
        return names[0]

    @contextmanager
    def _explained(self) -> Iterator[None]:
        """A server may quote the key in its refusal, so the original error is never shown."""
        try:
            yield
        except openai.APIStatusError as error:
            status, said = error.status_code, self._quoted(error)
            if status >= 500 or status in (408, 409, 429):
                raise RunError(f"{SERVER} keeps failing ({said}). {RESUME}") from None
            hint = {
                401: f" Put its key in {KEY_VARIABLE}.",
                403: f" Put its key in {KEY_VARIABLE}.",
                404: " Check the model's name, and that the address ends in /v1.",
            }.get(status, "")
            raise UserError(f"{SERVER} refused the request ({said}).{hint}") from None
        except openai.APIConnectionError as error:
            raise RunError(f"{SERVER} does not answer ({error.message}) {RESUME}") from None
        except (AttributeError, TypeError, ValueError):
            raise UserError(f"{SERVER} does not answer as an OpenAI server does.") from None

    def _quoted(self, error: openai.APIStatusError) -> str:
        return (error.message.replace(self._key, "[key]") if self._key else error.message)[:300]


def _check(url: str) -> None:
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise UserError("--llm takes an address such as http://host:8000/v1.")
    if "@" in parts.netloc or parts.query:
        raise UserError(f"The address in --llm must hold no secret. Put the key in {KEY_VARIABLE}.")


def _read(answer: Any) -> Reply:
    """The client checks nothing, and servers leave out what they have no value for."""
    if not answer.choices:
        return Reply(failure=SERVER_ERROR, complaint="it sent no choices")
    choice, usage = answer.choices[0], answer.usage
    tokens = tuple(
        Token(_whole(x.token), _alternatives(x.top_logprobs or ()))
        for x in (choice.logprobs and choice.logprobs.content) or ()
    )
    return Reply(
        text=_whole(choice.message.content or ""),
        cut_off=choice.finish_reason == "length",
        tokens=tokens,
        prompt_tokens=(usage and usage.prompt_tokens) or 0,
        reply_tokens=(usage and usage.completion_tokens) or 0,
    )


def _alternatives(likeliest: Any) -> list[tuple[str, float]]:
    """JSON has no minus infinity, so an impossible token's score may come as null."""
    return [(_whole(x.token), x.logprob) for x in likeliest if x.logprob is not None]


def _whole(text: str) -> str:
    """JSON can carry half of a character, which no file or tokenizer takes."""
    return text.encode(errors="replace").decode()
