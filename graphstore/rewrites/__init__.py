"""How a model is run, as functions from one valid graph to another. A `Recipe` names them; a `Deriver` runs them."""

from graphstore.rewrites.deriver import Deriver, Stage
from graphstore.rewrites.recipe import Recipe

__all__ = ["Deriver", "Recipe", "Stage"]
