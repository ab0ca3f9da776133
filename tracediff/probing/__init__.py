"""Making the cases of `tracediff probe`: nodes and groups of nodes, varied within the spec."""
