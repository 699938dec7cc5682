"""The `sfumato` command. Nothing slow is imported here, so that Ctrl-C is in hand from the first moment."""

from sfumato.cli.signals import exit_on_signals


def main(args: list[str] | None = None) -> int:
    """Runs the command line, and returns its exit status."""
    exit_on_signals()
    from sfumato.cli.app import execute

    return execute(args)
