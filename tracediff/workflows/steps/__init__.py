"""Comparing several runs: the steps of a generation, or one run for each set of inputs.

Start with compare.py. Each run is judged as a single one is. A `Course` finds the reference for the
backend's next step, a `Handover` checks the inputs that the backend gave itself, and a `Ledger`
folds the reports into one.
"""
