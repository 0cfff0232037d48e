"""Damaged text to the small languages that we parse: a result, or our own error, and nothing else."""

import json

import duckdb

from graphstore.analysis.results import Sizes
from graphstore.db import patterns
from graphstore.db.rows import rows_of
from graphstore.formats.hub_address import canonical_address, is_remote, parse_address
from graphstore.formats.pt2.sizes import expression_of, guard_of
from graphstore.ir.dims import size_of, substituted, symbols_in
from graphstore.limits import MAX_DIMENSION
from graphstore.rewrites import Deriver, Recipe
from tests.durability.fuzzing import ROUNDS, json_mutants, text_mutants, try_each
from tests.formats.test_checkpoints import CONFIG
from tests.support import Analysed, dense, save

PATTERNS = [
    "MATCH ~(~a~:~MatMul~)~-~>~(~b~:~Relu~|~Add~)",
    "(a)~-[~*~1~..~3~]->~(~:~`Relu`~)~<-~[~0~]~-~(c)~,~(a)~-->~(c)",
    "(~select~:~matmul~)~<--~()~-[*2]->~(order)",
]
RECIPES = [
    "--serving ~--tensor-parallel ~2~ --weights ~int4~ --group-size ~32~ --kv ~fp8~ --fuse ",
    "--weights ~bf16~ --activations ~fp16~ --train ~--optimizer ~adam~ --checkpoint ~--freeze ~'layers.*'~ --fuse ",
    "--weights ~q4_k~ --activations ~int8~ --kv ~nf4~ --tensor-parallel ~1",
]


def test_pattern():
    with duckdb.connect() as connection:

        def compiles(text):
            query = patterns.compile_pattern(patterns.parse(text), "", None, len(text) % 2, len(text) % 3 == 0)
            assert len(connection.extract_statements(query)) == 1

        try_each(text_mutants(PATTERNS, 6 * ROUNDS), compiles)


def test_pattern_on_a_database(store, tmp_path):
    store.ingest(save(dense(4, 3), tmp_path / "net.onnx"), jobs=1)
    with store.snapshot():
        try_each(text_mutants(PATTERNS[::-1]), store.match)


def test_recipe():
    def reads_back(text):
        recipe = Recipe.from_text(text)
        assert Recipe.from_text(recipe.text).text.encode() == recipe.text.encode()

    try_each(text_mutants(RECIPES, 6 * ROUNDS), reads_back)


def test_options_of_derive(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    graph = Analysed(tmp_path / "config.json").graph

    def derive(text):
        options = json.loads(text)
        # As Store.derive takes them.
        options["freeze"] = tuple(names if isinstance(names := options.get("freeze", []), list) else [names])
        rows_of(Deriver(graph).variant(Recipe(**options).checked(), Sizes({"seq": 2})))

    for options in [
        {"serving": True, "tensor_parallel": 2, "weights": "int4", "group_size": 32, "kv": "q8_0", "fuse": True},
        {"weights": "bf16", "activations": "fp16", "train": True, "optimizer": "sgd", "freeze": ["self_attn"]},
    ]:
        try_each(json_mutants(options, "options", ROUNDS // 4), derive)


def test_hub_address():
    def parses(text):
        address = parse_address(canonical_address(text) if is_remote(text) else text)
        assert ".." not in address.path.split("/") and str(address).encode()

    addresses = [
        "hf://~org~/~repo~@~refs/pr/1~/~onnx~/~model.onnx",
        "https://huggingface.co/~models/~org~/~repo~/~blob~/~main~/~a~%20~b.gguf~?~download=true~#~..~%2e%2e",
        "hf://~gpt2~@~v1~%2F~2",
    ]
    try_each(text_mutants(addresses, 6 * ROUNDS), parses)


def test_dimension():
    def evaluates(text):
        size = size_of(substituted(text, {"seq": "2*n + 1"}), dict.fromkeys([*symbols_in(text), "n"], 7))
        assert size is None or (type(size) is int and 0 <= size <= MAX_DIMENSION)

    expressions = [
        "8~*~(~height~//~4~)~ + ~seq~**~2~ - ~1.5~%~3",
        "Max(~1~,~ceiling(~seq~/~3~)~)~ <= ~RoundDecimal(~exp(~past~)~,~2~)",
        "lshift(~floatpow(~seq~,~0.5~)~,~bitwise_and(~-~3~,~where(~a~==~b~,~log(~0~)~,~1~)~)~)",
    ]
    try_each(text_mutants(expressions, 6 * ROUNDS), evaluates)


def test_size_or_guard_of_a_pt2():
    def translates(text):
        for expression in (expression_of(text), guard_of(text, lambda path, axis: "s0")):
            size_of(expression, {"s0": 4})

    expressions = [
        "Add(~Mul(~Integer(~2~)~,~Symbol(~'s0'~, positive=True~)~)~,~FloorDiv(~Rational(1, 2)~,~Integer(-1)~)~)",
        "L~['x']~.size()~[~1~]~ % ~2~ == ~0~ and ~max(~1~,~L['kw']~[0]~.size()[0]~)~ != ~math.floor(~3.5~)",
    ]
    try_each(text_mutants(expressions, 6 * ROUNDS), translates)
