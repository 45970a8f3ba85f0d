"""The web page: plain files, which hold no secret and so need no key."""

from pathlib import Path

from fastapi import APIRouter, Response

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    # The second line of defence for a model's text: nothing inline runs, and nothing is fetched from elsewhere.
    "Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'; base-uri 'none'; form-action 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}

PATHS = {
    "/" if file.name == "index.html" else f"/page/{file.name}": file
    for file in Path(__file__).parent.iterdir()
    if file.suffix in _TYPES
}


def routes() -> APIRouter:
    router = APIRouter(include_in_schema=False)

    def add(path: str, content: bytes, media_type: str) -> None:
        @router.api_route(path, methods=["GET", "HEAD"])
        async def send() -> Response:
            return Response(content, headers=_HEADERS, media_type=media_type)

    for path, file in PATHS.items():
        add(path, file.read_bytes(), _TYPES[file.suffix])
    return router
