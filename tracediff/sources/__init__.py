"""Each kind of ACTUAL, turned into a Source."""
