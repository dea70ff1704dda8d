"""The hunt's choices for a core's ports: `--port-bits` and `--resync`."""

import random

from hwexport.targets.hdl.dataflow.port_widths import sample_bits


def port_options(seed):
    """They have a generator of their own, so a seed's other choices do not depend on them."""
    r = random.Random(f"ports {seed}")
    return {
        "port_bits": r.choice([None, None, None, 8, 16, 32, 64, 256]),
        "resync": r.choice([None, None, "tlast", "tuser"]),
    }


def with_possible_ports(options, graph):
    """The ports are widened until they allow the speed. Plain ones cannot resynchronise."""
    options = dict(options)
    if options.get("interface") == "plain":
        options.pop("resync", None)
    if options.get("port_bits") and options.get("ii"):
        while options["port_bits"] * options["ii"] < max(sample_bits(graph)):
            options["port_bits"] *= 2
    return options
