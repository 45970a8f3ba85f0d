"""This package serves the web page, as plain files that need no build. They hold no secret, and so need no key.

`main.js` starts the page, and polls the server. `chat.js` sends messages, `turns.js` and `markdown.js` draw them, and
`conversations.js` keeps them in `store.js`. `models.js`, `cluster.js`, `controls.js` and `pull.js` are the rest of the
page. They reach the server only through `api.js`.
"""

from pathlib import Path

from fastapi import Response

from llmrun.server.routing import Router

_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    # The second line of defence for a model's text: nothing inline runs, and nothing is fetched from elsewhere.
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'; base-uri 'none'; form-action 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}

_FILES_BY_PATH = {
    "/" if file.name == "index.html" else f"/page/{file.name}": file
    for file in Path(__file__).parent.iterdir()
    if file.suffix in _MEDIA_TYPES
}


def routes() -> Router:
    """Returns a route for each of the page's files, which are read once, here."""
    router = Router(is_public=True)

    def add(path: str, content: bytes, media_type: str) -> None:
        @router.api_route(path, methods=["GET", "HEAD"], include_in_schema=False)
        async def send() -> Response:
            return Response(content, headers=_HEADERS, media_type=media_type)

    for path, file in _FILES_BY_PATH.items():
        add(path, file.read_bytes(), _MEDIA_TYPES[file.suffix])
    return router
