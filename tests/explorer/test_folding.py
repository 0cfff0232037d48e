import random

import numpy as np
import pytest

from graphstore import GraphBuilder
from graphstore.explorer.folding import fold
from graphstore.explorer.outline import Outline
from graphstore.explorer.scene import Scene, first_view, path_to
from tests.explorer import models
from tests.support import summary_of


def folded(store, model):
    outline = Outline(store, summary_of(store, model)["model_id"])
    return outline, fold(outline)


@pytest.mark.parametrize("modules", [True, False])
def test_repeated_layers_are_drawn_once(store, modules):
    store.add(models.stack(layers=50, modules=modules), dims={"batch": 1})
    outline, top = folded(store, "stack")
    assert [(part.kind, part.copies, part.size) for part in top] == [("repeat", 50, 4), ("node", 1, 1)]
    scene = Scene(outline, top, first_view(outline, top))
    assert [outline.ops[box.part.start] for box in scene.boxes] == ["MatMul", "Relu", "MatMul", "Add", "MatMul"]
    # From the input (-1) to the first product and to the Add, and no arrow from one copy to the next.
    assert {arrow[:2] for arrow in scene.arrows()} == {(-1, 0), (-1, 3), (0, 1), (1, 2), (2, 3), (3, 4), (4, -1)}
    assert scene.sums(outline.flops)[0] == 50 * 2 * models.WIDTH**2


def test_a_smaller_window_opens_less(explored):
    outline, top = folded(explored, "stack")
    sizes = [len(Scene(outline, top, first_view(outline, top, (900, height))).boxes) for height in (250, 800)]
    assert sizes == [len(["mlp", "Add", "head"]), 5]


def test_blocks_that_are_wired_differently_are_no_copies(store):
    builder = GraphBuilder("wired")
    x = builder.input("x", [4])
    for layer, is_chained in enumerate([True, True, False]):
        first = builder.op("Relu", x, module=f"layers.{layer}")
        second = builder.op("Tanh", first if is_chained else x, module=f"layers.{layer}")
        x = builder.op("Add", first, second, module=f"layers.{layer}")
    store.add(builder.build())
    assert [part.copies for part in folded(store, "wired")[1]] == [2, 1]


@pytest.mark.parametrize("seed", range(4))
def test_any_graph_opens_small_and_every_node_can_be_reached(store, seed):
    chance, builder = random.Random(seed), GraphBuilder("random")
    values = [builder.input("x", [4])]
    for number in range(300):
        module = chance.choice([None, "a", f"b.{number // 20}", f"b.{number // 20}.c"]) if seed % 2 else None
        op_type, arity = chance.choice([("Relu", 1), ("Tanh", 1), ("Add", 2), ("Mul", 2)])
        values.append(builder.op(op_type, *chance.choices(values[-4:], k=arity), module=module))
    store.add(builder.build())
    outline, top = folded(store, "random")
    scene = Scene(outline, top, first_view(outline, top))
    assert len(scene.boxes) <= 36 and scene.sums(np.ones(len(outline))).sum() == 300
    for node_id in chance.sample(range(300), 40):
        position = int(outline.position_of[node_id])
        scene = Scene(outline, top, path_to(top, position))
        box = scene.boxes[scene.box_at[position]]
        assert (box.part.kind, outline.node_ids[box.part.start + box.shift]) == ("node", node_id)


def test_a_node_with_no_module_stays_in_its_layer(store):
    """As after an optimiser: a fused product begins each layer, and a new node lies in its middle."""
    builder = GraphBuilder("fused")
    x = builder.op("Relu", builder.input("x", [1, 8]), module="embed")
    for layer in range(4):
        x = builder.op("MatMul", x, builder.weight(f"w{layer}", [8, 8]))
        x = builder.op("Neg", builder.op("Relu", x, module=f"layers.{layer}.act"))
        x = builder.op("Tanh", x, module=f"layers.{layer}.out")
    store.add(builder.build())
    outline, top = folded(store, "fused")
    assert [(part.kind, part.copies, part.size) for part in top] == [("node", 1, 1), ("repeat", 4, 4)]
    assert [path[:2] for path in outline.paths[1:]] == [("layers", str(at // 4)) for at in range(16)]


def test_main_modules_stay_in_view_among_many_loose_nodes(store):
    builder, generator = GraphBuilder("speech"), random.Random(0)
    x = builder.input("x", [1, 8])
    for module in ("encoder", "durations", "flow", "decoder"):
        x = builder.op("Tanh", builder.op("Relu", x, module=module), module=module)
        for _ in range(20):
            x = builder.op(generator.choice(["Abs", "Cos", "Erf", "Exp", "Neg", "Sin", "Sign", "Floor"]), x)
    store.add(builder.build())
    outline, top = folded(store, "speech")
    modules = [outline.paths[part.start][0] for part in top if part.kind == "module"]
    assert modules == ["encoder", "durations", "flow", "decoder"]
