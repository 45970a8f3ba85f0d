"""What travels between a client and a paired worker. It uses no other part of `cluster`."""
