"""The one comparison. docs/verdicts.md has its six rules.

walk.py visits the tensors. judge.py says whether one is right: within `bounds.Bound.allowance` of
its replay, or of one of `right_answers.RIGHT_ANSWERS`. blame.py says who is at fault if it is not.
"""
