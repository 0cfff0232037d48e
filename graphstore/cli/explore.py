"""explore"""

from contextlib import suppress
from pathlib import Path

import click

from graphstore.cli import options
from graphstore.cli.options import open_store, say


@click.command("explore")
@click.option("--port", type=click.IntRange(0, 65535), metavar="N", help="0 picks one. Default: 8642, if it is free.")
@click.option("--no-browser", is_flag=True, help="Only print the address.")
@options.limit_options(timeout=30, max_memory="2GiB", max_rows=1_000_000)
@options.db_option
def explore_command(port: int | None, no_browser: bool, timeout: float, max_memory: int, max_rows: int) -> None:
    """Browse the models, their graphs and their costs, with a SQL console.

    It is read-only, answers only at the address that it prints, and runs until Ctrl-C.
    Other commands can write meanwhile.

    \b
    Examples:
      graphstore explore
      graphstore explore --port 0 --no-browser
    """
    import tempfile
    import threading
    import webbrowser

    from graphstore.explorer.reader import Source
    from graphstore.explorer.server import Server, launcher, listen

    store = open_store()
    options.has_models(store)
    server = Server(Source(store.path, timeout, max_memory, max_rows))
    with listen(port) as listener, tempfile.TemporaryDirectory() as private, suppress(KeyboardInterrupt):
        click.echo(address := server.address(listener))
        say("Press Ctrl-C to stop.")
        if not no_browser:
            threading.Thread(target=webbrowser.open, args=[launcher(address, Path(private))], daemon=True).start()
        server.run([listener])
