"""Other forms of shared operators, such as those that need no copy: a view of their input, or in its place."""

from graphstore.ops.registry import RULES

# By the shared `op` that each stands for.
VIEWS = {op: f"graphstore::{op}View" for op in ("Slice", "Split", "Transpose")}
IN_PLACE_FORMS = {op: f"graphstore::{op}InPlace" for op in ("Concat", "TensorScatter", "ScatterND", "Add")}

for _op, _name in VIEWS.items():
    RULES[_name] = RULES[_op].changed(is_view=True)
for _op, _name in IN_PLACE_FORMS.items():
    RULES[_name] = RULES[_op].changed(is_in_place=True)

# A product of two weights that training changes, so that it cannot be folded away.
ADAPTER_PRODUCT_NODE = "graphstore::AdapterProduct"
RULES[ADAPTER_PRODUCT_NODE] = RULES["MatMul"].changed(is_pure=False)
