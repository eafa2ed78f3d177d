"""How a route is declared. The router, the guard and the OpenAPI document all follow from that one place."""

from collections.abc import Callable, Coroutine, Iterable
from typing import Any, NamedTuple, TypeVar

from fastapi import APIRouter, Request, Response
from fastapi.routing import APIRoute

from busload.producers.gateway.http.error_forms import FORM_OF_PATH, OPENAI_ERRORS, ErrorForm
from busload.wire.limits import MAX_REQUEST_BYTES
from busload.wire.results import Json

F = TypeVar("F", bound=Callable[..., Any])

CALLER = "busload.caller"  # its key in the ASGI scope


class Route(NamedTuple):
    method: str
    path: str
    handler: Callable[..., Any]
    body: Callable[[], Json] | None
    public: bool
    max_bytes: int


class _CallerRoute(APIRoute):
    """Gives its handler the guard's `Caller` in place of a plain request."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_caller(request: Request) -> Response:
            return await handle(request.scope.pop(CALLER))

        return handle_caller


class Api:
    """Routes that share a heading in the docs, and a form of error."""

    def __init__(
        self, heading: str, error_form: ErrorForm = OPENAI_ERRORS, errors: Iterable[int] = ()
    ) -> None:
        self.router = APIRouter(tags=[heading], route_class=_CallerRoute)
        self.routes: list[Route] = []
        self._error_form = error_form
        self._errors = errors or error_form.meanings

    def route(
        self,
        method_and_path: str,
        *,
        body: Callable[[], Json] | None = None,
        parameters: Iterable[Json] = (),
        events: str | None = None,
        errors: Iterable[int] | None = None,
        public: bool = False,
        max_bytes: int = MAX_REQUEST_BYTES,
        **options: Any,
    ) -> Callable[[F], F]:
        """Declare a route. The `options` are FastAPI's, such as `response_model`.

        `body` gives the schema of the JSON that the handler reads by itself. Such a handler takes only the
        `Caller` and returns a `Response`, so the guard calls it directly; `parameters` are the others that
        it reads. `events` describes a reply that is a stream. `errors` are the statuses that it can fail
        with, if not the API's usual ones. Unless it is `public`, it needs a key once keys are in use.
        """
        method, path = method_and_path.split()
        statuses = self._errors if errors is None else errors
        responses = options.pop("responses", {}) | self._error_form.responses(statuses)
        if events:
            responses[200] = {"description": events, "content": {"text/event-stream": {}}}
        if parameters:
            options["openapi_extra"] = {"parameters": list(parameters)}

        def declare(handler: F) -> F:
            self.router.add_api_route(path, handler, methods=[method], responses=responses, **options)
            self.routes.append(Route(method, path, handler, body, public, max_bytes))
            FORM_OF_PATH[path] = self._error_form
            return handler

        return declare
