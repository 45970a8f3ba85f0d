"""This package is the HTTP server, whose routes are thin adapters over the Python API.

`serve` runs it, and `app` assembles it. A request comes in through `transport`, passes `middleware`, which applies
`access` and `limits`, and reaches a route. Each vendor's API, or dialect, has a folder: `openai`, `anthropic`, `ollama`
and `llama_server`. `control` has the routes that pause, reload and unload a model, and `page` has the web page.
`python_api` serves `llmrun.connect`. `request_log` logs each `request_record`, and counts it for `metrics`.

A dialect declares its routes with `routing`. It reads a request with `http` and `request_fields`, which leave what they
don't know to `ignored_fields`, and the parts that dialects share with `chat_fields`, `reasoning_fields`,
`sampling_fields`, `samplers` and `prompts`. It shapes a reply with `reply_format`, `blocks` and `reply_fields`.
`generation` sends that, and `dialects` frames its events and words its errors. No dialect imports another.

The package may use `runtime` and all below it but `native`. Only `cli` uses it.
"""
