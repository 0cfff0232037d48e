"""The versions of the release and of its cost rules, kept apart so that any layer can read them."""

__version__ = "0.3.0"
# Stored with each model. Raise it whenever a change of rule moves a number.
COST_VERSION = 3
