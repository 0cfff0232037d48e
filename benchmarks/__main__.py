"""python -m benchmarks [NAME...]"""

import sys
import tempfile
from pathlib import Path

from benchmarks import (
    explorer,
    ingesting,
    other_tools,
    patterns,
    prediction,
    reading,
    release,
    scaling,
    serving,
    topology,
    training,
    variants,
)

BENCHMARKS = {
    "startup": ingesting.startup,
    "first": release.first_ingest,
    "exact": other_tools.exact_macs,
    "weights": other_tools.bert_base,
    "throughput": release.throughput,
    "cost": release.costing,
    "million": release.large_graph,
    "llm": ingesting.llm_configs,
    "topology": topology.macros,
    "graph": scaling.one_large_graph,
    "report": scaling.html_report,
    "zoo": scaling.large_zoo,
    "many": scaling.many_small_graphs,
    "match": patterns.matching,
    "diff": reading.diffing,
    "export": reading.exporting,
    "explorer": explorer.first_views,
    "derive": variants.deriving,
    "fit": variants.fitting,
    "timm": prediction.timm_errors,
    "cpu": prediction.cpu_errors,
    "predict": prediction.speed,
    "training": training.errors,
    "layouts": training.layouts,
    "serving": serving.errors,
    "size": serving.sizing,
    "plan": variants.planning,
    "fusion": variants.fusion_beside_onnx_runtime,
}


def main(names: list[str]) -> None:
    if unknown := set(names) - set(BENCHMARKS):
        sys.exit(f"There is no benchmark {min(unknown)!r}. Choose from: {', '.join(BENCHMARKS)}")
    print("| Work | Took | Beside | Took | Ratio |\n|---|---:|---|---:|---:|")
    for name in names or BENCHMARKS:
        with tempfile.TemporaryDirectory() as folder:
            for row in BENCHMARKS[name](Path(folder)):
                print(row, flush=True)


main(sys.argv[1:])
