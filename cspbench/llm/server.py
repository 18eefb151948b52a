"""Asks vLLM, llama.cpp or any other OpenAI-compatible server."""

import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import urlsplit

import openai

from cspbench.errors import RunError, UserError
from cspbench.llm.engine import SERVER_ERROR, TOO_LONG, Engine, Reply, Request, Sampling, Token

KEY_VARIABLE = "OPENAI_API_KEY"
CONCURRENCY = 32
RETRIES = 4
"""The client waits half a second before the first, and twice as long before each next."""
REPLY_SECONDS, CONNECT_SECONDS = 600, 10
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
        # A server that was started from a file or folder calls its model by that path.
        self.name = PurePosixPath(self._model).name if self._model[0] in "/.~" else self._model

    def complete(
        self, requests: Sequence[Request], sampling: Sampling
    ) -> Iterator[tuple[int, Reply]]:
        pool = ThreadPoolExecutor(CONCURRENCY)
        asked = {pool.submit(self._reply, x, sampling): n for n, x in enumerate(requests)}
        # llama.cpp fails on the odd prompt every time. More than a few means a broken server.
        tolerated = min(len(requests) - 1, 1 + len(requests) // 20)
        try:
            for done in as_completed(asked):
                with self._explained():
                    try:
                        reply = done.result()
                    except openai.InternalServerError:
                        if (tolerated := tolerated - 1) < 0:
                            raise
                        reply = Reply(failure=SERVER_ERROR)
                yield asked[done], reply
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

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
        resume = "Replies so far are kept, so repeat the command once it works."
        try:
            yield
        except openai.APIStatusError as error:
            status, said = error.status_code, self._without_key(error.message)[:300]
            if status >= 500 or status in (408, 409, 429):
                raise RunError(f"{self._url} keeps failing ({said}). {resume}") from None
            hint = {
                401: f" Put its key in {KEY_VARIABLE}.",
                403: f" Put its key in {KEY_VARIABLE}.",
                404: " Check the model's name, and that the address ends in /v1.",
            }.get(status, "")
            raise UserError(f"{self._url} refused the request ({said}).{hint}") from None
        except openai.APIConnectionError as error:
            raise RunError(f"{self._url} does not answer ({error.message}) {resume}") from None
        except (AttributeError, TypeError, ValueError):
            raise UserError(f"{self._url} does not answer as an OpenAI server does.") from None

    def _without_key(self, text: str) -> str:
        return text.replace(self._key, "[key]") if self._key else text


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
        return Reply()
    choice, usage = answer.choices[0], answer.usage
    tokens = tuple(
        Token(_whole(x.token), [(_whole(y.token), y.logprob) for y in x.top_logprobs or ()])
        for x in (choice.logprobs and choice.logprobs.content) or ()
    )
    return Reply(
        text=_whole(choice.message.content or ""),
        cut_off=choice.finish_reason == "length",
        tokens=tokens,
        prompt_tokens=(usage and usage.prompt_tokens) or 0,
        reply_tokens=(usage and usage.completion_tokens) or 0,
    )


def _whole(text: str) -> str:
    """JSON can carry half of a character, which no file or tokenizer takes."""
    return text.encode(errors="replace").decode()
