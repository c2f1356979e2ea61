"""Checks that a component keeps its contract, for this package's tests and for yours.

Each takes a function that builds the component from the sizes that a model would supply, such as the class itself
or a `functools.partial` of it. Keep it small: it is built and compiled several times. A check that fails raises an
`AssertionError` that says what was broken.
"""

from rnnt.testing.components import check_encoder, check_frontend, check_loss, check_predictor, check_search

__all__ = ["check_encoder", "check_frontend", "check_loss", "check_predictor", "check_search"]
