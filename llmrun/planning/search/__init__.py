"""From a model's sizes and the devices' figures to a Plan. Pure: nothing here reads a file, a clock or a socket."""
