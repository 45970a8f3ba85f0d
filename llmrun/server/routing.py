"""Lets a group of routes declare its dialect and who may use it, so that both are known before a route runs."""

from collections.abc import Sequence

from fastapi import APIRouter
from starlette.routing import Match
from starlette.types import Scope

from llmrun.server.dialects import DEFAULT_DIALECT, Dialect


class Router(APIRouter):
    """Holds routes whose errors and streams have one dialect, and to which the same rules of access apply.

    A route that `is_public` needs no key. One that `is_control` is only for this machine unless the server has a key,
    and gets through to a server that is full. /openapi.json has the routes of those that say `is_listed`.
    """

    def __init__(
        self,
        prefix: str = "",
        dialect: Dialect = DEFAULT_DIALECT,
        *,
        is_public: bool = False,
        is_control: bool = False,
        is_listed: bool = True,
    ) -> None:
        super().__init__(prefix=prefix, include_in_schema=is_listed)
        self.dialect = dialect
        self.is_public = is_public
        self.is_control = is_control


def router_of(routers: Sequence[Router], scope: Scope) -> Router:
    """Returns the router that has a request's route. If none has, only the result's dialect is of use."""
    nearest = None
    for router in routers:
        matches = {route.matches(scope)[0] for route in router.routes}
        if Match.FULL in matches:
            return router
        is_near = Match.PARTIAL in matches or (router.prefix and scope["path"].startswith(f"{router.prefix}/"))
        if is_near and nearest is None:
            nearest = router
    return Router(dialect=nearest.dialect if nearest else DEFAULT_DIALECT)
