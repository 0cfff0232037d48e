"""device"""

import sys

import click

from graphstore.cli import options
from graphstore.cli.options import open_store, say
from graphstore.report.quantities import parse_amount
from graphstore.report.table import READABLE_FORMATS, write_rows

_HEADINGS = {
    "peak_flops_per_second": "peak",
    "memory_bytes_per_second": "bandwidth",
    "capacity_bytes": "memory",
    "vector_flops_per_second": "vector",
    "link_bytes_per_second": "link",
    "cards_per_node": "node",
    "network_bytes_per_second": "network",
}


@click.command("device")
@click.argument("name", required=False)
@click.option("--peak", "peaks", multiple=True, metavar="DTYPE=FLOPS", help="Dense FLOP/s in a dtype. Repeatable.")
@click.option("--bandwidth", metavar="BYTES", help="Memory bandwidth, a second.")
@click.option("--vector", multiple=True, metavar="DTYPE=FLOPS", help="FLOP/s of element-wise work. Repeatable.")
@click.option("--link-bandwidth", metavar="BYTES", help="Bandwidth to other devices, a second, in one direction.")
@click.option("--cards-per-node", type=click.IntRange(min=1), metavar="N", help="How many cards that link joins.")
@click.option("--network-bandwidth", metavar="BYTES", help="One card's bandwidth to other nodes, in one direction.")
@click.option("--capacity", metavar="BYTES", help="The memory that a program can allocate.")
@click.option("--source", metavar="TEXT", help="Where the figures come from.")
@click.option("--remove", is_flag=True, help="Remove the device instead.")
@options.format_option
@options.db_option
def device_command(
    name: str | None,
    peaks: tuple[str, ...],
    bandwidth: str | None,
    vector: tuple[str, ...],
    link_bandwidth: str | None,
    cards_per_node: int | None,
    network_bandwidth: str | None,
    capacity: str | None,
    source: str | None,
    remove: bool,
    form: str,
) -> None:
    """List the devices for roofline estimates, or add one.

    \b
    Examples:
      graphstore device
      graphstore device my-npu --peak int8=40T --peak fp32=2T --bandwidth 100GB
    """
    store = open_store()
    describes = (
        peaks or bandwidth or vector or link_bandwidth or cards_per_node or network_bandwidth or capacity or source
    )
    if (remove or describes) and (name is None or (remove and describes)):
        raise click.UsageError("Give a NAME, and either its figures or --remove.")
    if name is not None and remove:
        store.remove_device(name)
        name = None
    elif name is not None and describes:
        if not bandwidth or not peaks or not all("=" in peak for peak in peaks + vector):
            raise click.UsageError("A device needs --bandwidth and a --peak such as float16=65T.")
        store.set_device(
            name,
            peak_flops_per_second=_rates(peaks, "--peak"),
            memory_bytes_per_second=_bandwidth(bandwidth, "--bandwidth"),
            capacity_bytes=parse_amount(capacity, "--capacity", is_bytes=True) if capacity else None,
            source=source,
            vector_flops_per_second=_rates(vector, "--vector"),
            link_bytes_per_second=_bandwidth(link_bandwidth, "--link-bandwidth") if link_bandwidth else None,
            cards_per_node=cards_per_node,
            network_bytes_per_second=_bandwidth(network_bandwidth, "--network-bandwidth")
            if network_bandwidth
            else None,
        )
    # _device raises for a name that is not there.
    chosen = "" if name is None else "SEMI JOIN _device($1) ON lower(device) = lower($1) AND bandwidth > 0"
    result = store.sql(f"FROM devices {chosen} ORDER BY device, peak_flops_per_second, dtype", name and [name])
    is_readable = form in READABLE_FORMATS
    shown = [column for column in result.columns if not is_readable or column not in ("source", "is_shipped")]
    rows = result.to_dicts()
    write_rows(sys.stdout, shown, [[row[c] for c in shown] for row in rows], form, readable=True, headings=_HEADINGS)
    if name and is_readable and rows[0]["source"]:
        say(f"Source: {rows[0]['source']}")


def _rates(texts: tuple[str, ...], flag: str) -> dict[str, float]:
    return {dtype: parse_amount(rate, flag, is_bytes=False) for dtype, _, rate in (t.partition("=") for t in texts)}


def _bandwidth(text: str, flag: str) -> float:
    return parse_amount(text.removesuffix("/s"), flag, is_bytes=True)
