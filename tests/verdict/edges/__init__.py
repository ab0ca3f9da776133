"""Each test holds one line that the verdict draws: an error just inside it, and one just past.

`python -m benchmarks.constants` shows that no line can move tenfold unnoticed.
"""
