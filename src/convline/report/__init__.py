"""The self-contained HTML pages: the model report, and the explanation of one prediction.

Templates receive only built-in values that this package assembles, never library objects, so that
mypy checks every attribute that a page depends on.
"""
