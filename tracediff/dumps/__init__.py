"""Reading dumps as backends write them, and pairing their names with a trace."""
