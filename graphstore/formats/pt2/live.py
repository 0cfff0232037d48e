"""A torch module in this process, exported and then read as its archive would be."""

import io
import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any

from graphstore.errors import ModelError
from graphstore.formats.pt2 import graph_of
from graphstore.formats.pt2.archive import read_archive
from graphstore.formats.pt2.symbols import AxisNames
from graphstore.ir.graph import Graph

_MAX_SUMMARY_CHARACTERS = 240


@contextmanager
def one_line_errors(action: str) -> Iterator[None]:
    """A failed export prints its whole graph, and its exception runs to pages."""
    level = logging.root.manager.disable
    logging.disable()
    try:
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()), warnings.catch_warnings(action="ignore"):
            yield
    except (ModelError, MemoryError):
        raise
    except Exception as error:
        summary = " ".join(str(error).strip().partition("\n\n")[0].split())[:_MAX_SUMMARY_CHARACTERS]
        raise ModelError(f"{action}: {type(error).__name__}: {summary}") from error
    finally:
        logging.disable(level)


def export_graph(
    module: Any,
    arguments: tuple[Any, ...],
    keywords: Mapping[str, Any],
    dynamic_shapes: Any,
    axis_names: AxisNames | None = None,
) -> Graph:
    import torch

    name, saved = type(module).__name__, io.BytesIO()
    with one_line_errors(f"torch.export cannot trace {name}"):
        program = torch.export.export(module, arguments, dict(keywords), dynamic_shapes=dynamic_shapes, strict=False)
        tensors = [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]
        identities = {path: str(id(tensor)) for path, tensor in tensors}
        # The program's own dictionaries, so the module keeps its weights while the archive gets none.
        for weights in (program.state_dict, program.constants):
            for path, tensor in list(weights.items()):
                if isinstance(tensor, torch.Tensor):
                    empty = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
                    weights[path] = (
                        torch.nn.Parameter(empty, False) if isinstance(tensor, torch.nn.Parameter) else empty
                    )
        program.example_inputs = None
        torch.export.save(program, saved)
    return graph_of(read_archive(saved, is_named_pt2=True)._replace(identities=identities), name, axis_names)
