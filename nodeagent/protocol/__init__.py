"""Everything that the hub and a machine must agree on, defined once for both."""
