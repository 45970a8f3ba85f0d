"""The side that borrows workers' devices. It may use `pairing` and `wire`."""
