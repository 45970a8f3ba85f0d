"""The side that lends its devices. It may use `pairing` and `wire`."""
