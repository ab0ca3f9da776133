"""Standard operators that the stock evaluator gets wrong, lacks or runs slowly."""
