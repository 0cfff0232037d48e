import pytest

from tests.support import sweep_size


def test_random_operators_have_the_runtimes_shapes():
    pytest.importorskip("onnxruntime")
    from tests.ops.differential import AGREED, compare

    verdicts = [compare(seed) for seed in range(sweep_size(300, 1500))]
    assert [detail for verdict, detail in verdicts if verdict not in AGREED] == []
    assert sum(verdict == "same shapes" for verdict, _ in verdicts) > 2 / 3 * len(verdicts)
