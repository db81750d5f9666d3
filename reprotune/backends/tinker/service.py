"""Calls to the service: none waits for ever, and what fails becomes one message without the key in it."""

import os
from collections.abc import Callable
from concurrent.futures import Future
from functools import cached_property
from threading import Thread
from typing import Any, TypeVar

import tinker

from reprotune import UserError
from reprotune.exits import without_secrets

T = TypeVar("T")
_QUICK_SECONDS = 60  # for what waits in no queue
_REMEDIES = {401: "Check TINKER_API_KEY.", 402: "Add credit to the account.", 403: "Check TINKER_API_KEY."}


class Service:
    def __init__(self, seconds: float) -> None:
        if not os.environ.get("TINKER_API_KEY"):
            raise UserError("backend is tinker, and there is no key. Put TINKER_API_KEY in the environment or in .env.")
        self.seconds = seconds

    @cached_property
    def session(self) -> tinker.ServiceClient:
        return tinker.ServiceClient(user_metadata={"created_by": "reprotune"})

    def wait(self, work: Callable[[], T], quick: bool = False) -> T:
        """In a thread, since the SDK also blocks outside its futures: while it connects, and while it retries."""
        seconds, outcome = min(self.seconds, _QUICK_SECONDS) if quick else self.seconds, Future[T]()

        def run() -> None:
            try:
                outcome.set_result(work())
            except BaseException as error:
                outcome.set_exception(error)

        Thread(target=run, daemon=True).start()
        try:
            return outcome.result(seconds)
        except TimeoutError:
            remedy = (
                "Check the connection and TINKER_BASE_URL" if quick else "Raise runtime.tinker_seconds if it is busy"
            )
            raise UserError(
                f"Tinker did not answer within {seconds:g} s. {remedy}, and run again: checkpoints so far are kept."
            ) from None
        except tinker.TinkerError as error:
            remedy = _REMEDIES.get(getattr(error, "status_code", 0), "Run again to go on from the last checkpoint.")
            cause = without_secrets(" ".join(str(error).split()))[:400].rstrip(".")
            raise UserError(f"Tinker refused or failed: {cause}. {remedy}") from None

    def result(self, future: tinker.APIFuture[T]) -> T:
        return self.wait(future.result)

    def ask(self, request: Callable[[tinker.RestClient], tinker.APIFuture[T]]) -> T:
        """These cost nothing, and need no session."""
        return self.wait(lambda: request(tinker.RestClient()).result(), quick=True)

    def require_model(self, name: str, max_tokens: int) -> None:
        offered = self.ask(lambda rest: rest.get_server_capabilities()).supported_models
        models = {model.model_name: model for model in offered if model.trainable is not False}
        if name not in models:
            raise UserError(f"Tinker does not train {name}. Set model.name to one of {', '.join(map(str, models))}.")
        if max_tokens > (context := models[name].max_context_length or max_tokens):
            raise UserError(f"Tinker takes {context} tokens for {name}. Set model.max_tokens to that or less.")

    def has(self, remote: str) -> bool:
        def look() -> bool:
            try:
                tinker.RestClient().get_weights_info_by_tinker_path(remote).result()
            except tinker.APIStatusError as error:
                if error.status_code not in (404, 410):
                    raise
                return False
            return True

        return self.wait(look, quick=True)

    def close(self, status: Any) -> None:
        """A session that cannot be closed ends by itself, so that fails no stage."""
        try:
            self.wait(lambda: self.session.close(status).result(), quick=True)
        except UserError:
            print("Tinker's session could not be closed. It will time out.", flush=True)
