"""This package is the HTTP server, whose routes are thin adapters over the Python API.

`serve` runs it, and `app` assembles it. A request comes in through `transport`, passes `middleware`, which applies
`access` and `limits`, and reaches a route. Each vendor's API, or dialect, has a folder: `openai`, `anthropic`, `ollama`
and `llama_server`. `control` has the routes that pause, reload and unload a model, and `page` has the web page.

The dialects share `http` and `request_fields` to read a request, and `reply_format`, `blocks` and `reply_fields` to
shape a reply. `generation` sends it, and `dialects` frames its events and words its errors. No dialect imports another.

The package may use `runtime` and all below it but `native`. Only `cli` uses it.
"""
