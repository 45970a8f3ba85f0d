"""This package is the relay, through which a child process's llama.cpp reaches all of its workers, plain and paired.

    ggml -> loopback -> ggml_port -> link -> connection -> worker

`ggml_port` reads ggml's requests, and answers those that need not wait with `tickets`, so that several steps can be in
flight. `link` sends them on in order, with the real bytes in place of each ticket. `relay` starts it all, and is the
one place that notices a silent worker. The package runs in threads of that child, and may use `client` and `wire`.
"""
