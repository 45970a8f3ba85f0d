"""This package guards the server's sockets, below the level of requests.

`acceptor` admits as many connections as `descriptors` allows, and `connection` drops a client that goes silent or sends
endless headers. It may use uvicorn and the server's shared modules, and knows no route.
"""
