"""A program's parameters, buffers and constants, and which of them are tied."""

from collections import Counter
from math import prod

from graphstore.formats.fields import Field
from graphstore.formats.pt2.archive import Archive
from graphstore.formats.pt2.scope import Scope, names_in
from graphstore.ir.dtypes import bytes_for
from graphstore.ir.graph import Graph, Role, Tensor

_ROLES: dict[str, Role] = {"parameter": "weight", "buffer": "buffer", "tensor_constant": "constant"}
_ADVICE = "save it with its weights in torch 2.9 or later, or use ingest_torch"


def add_stored(scope: Scope, specs: list[tuple[str, Field]], archive: Archive) -> dict[str, int]:
    """Returns the tensors by their paths in the module. Tied ones are one tensor, under the first of their paths."""
    specs = [(kind, spec) for kind, spec in specs if kind in _ROLES]
    identities = _inferred_ties(scope, specs, archive) | archive.identities
    by_identity: dict[str, int] = {}
    stored = {}
    for kind, spec in specs:
        name, path = spec["arg"]["name"].text(), spec[f"{kind}_name"].text()
        if (identity := identities.get(path, path)) not in by_identity:
            by_identity[identity] = scope.define(name)
            tensor = scope.graph.tensors[by_identity[identity]]
            tensor.name, tensor.is_stored, tensor.declared_role = path, True, _ROLES[kind]
        stored[path] = scope.ids[name] = by_identity[identity]
    return stored


def _inferred_ties(scope: Scope, specs: list[tuple[str, Field]], archive: Archive) -> dict[str, str]:
    """Export reads a tied weight by one of its names only, so an unread one like a read one may be its other name.

    Where the archive has storages, there are as many ties as it lacks storages of that size.
    """

    def described(kind: str) -> dict[str, Tensor]:
        saved = [spec for its_kind, spec in specs if its_kind == kind and spec.get("persistent", True).flag()]
        return {spec[f"{kind}_name"].text(): scope.describe(spec["arg"]["name"].text()) for spec in saved}

    tensors = {path: tensor for path, tensor in described("parameter").items() if path not in archive.identities}
    if not tensors:
        return {}
    arguments = [item["arg"] for node in scope.source["nodes"].items() for item in node["inputs"].items()]
    read = {name for argument in arguments + scope.source["outputs"].items() for name in names_in(argument)}
    by_shape = {(t.dtype, t.declared_shape): path for path, t in reversed(tensors.items()) if t.name in read}
    lacking = Counter(map(_bytes_of, [*tensors.values(), *described("buffer").values()]))
    lacking.subtract(archive.storage_bytes)
    # Weights that are views of one flat storage lack their own, and are not tied.
    has_storages = any(archive.storage_bytes)
    sizes_stored = set(archive.storage_bytes)

    ties = {}
    for path, tensor in sorted(tensors.items(), key=lambda item: item[1].name in read):
        tied, size = by_shape.get((tensor.dtype, tensor.declared_shape), path), _bytes_of(tensor)
        if tied != path and lacking[size] > 0 and (tensor.name not in read or size in sizes_stored):
            lacking[size] -= 1
            ties[path] = tied
    is_accounted_for = has_storages and not +lacking
    if is_accounted_for:
        _add_unlisted(scope.graph, list((-lacking).elements()), [tensor.dtype for tensor in tensors.values()])
    elif ties:
        path, tied = next(iter(ties.items()))
        others = f" ({len(ties) - 1} more likewise)" if len(ties) > 1 else ""
        scope.graph.assumptions.append(f"the unread parameter {path!r} is taken as tied to {tied!r}{others}; {_ADVICE}")
    return ties


def _add_unlisted(graph: Graph, sizes: list[int], dtypes: list[str | None]) -> None:
    """A strict export leaves a layer that never runs out of the program, though its weights are saved."""
    ((dtype, _),) = Counter(dtypes).most_common(1)
    if sizes := [size for size in sizes if size]:
        for place, size in enumerate(sizes):
            graph.add_tensor(Tensor(f"unused.{place}", dtype, (size // (bytes_for(dtype, 1) or 1),), True, "weight"))
        graph.assumptions.append(
            f"{len(sizes)} saved tensors that the program does not list are taken as {dtype} parameters; {_ADVICE}"
        )


def _bytes_of(tensor: Tensor) -> int:
    return bytes_for(tensor.dtype, prod(size for size in tensor.declared_shape or () if isinstance(size, int))) or 0
