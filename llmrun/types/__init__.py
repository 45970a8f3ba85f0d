"""Plain values that processes and packages exchange. It may use `config`."""
