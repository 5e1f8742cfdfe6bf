import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--set", action="append", default=[], help="A change to the `small` preset, as for rffm pretrain.")


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    """Print each benchmark's throughput, for which pytest-benchmark's table has no column."""
    terminalreporter.section("throughput, at the median time")
    for report in terminalreporter.stats.get("passed", []):
        for unit, rate in report.user_properties:
            terminalreporter.line(f"{report.head_line:<60}{rate:10,.1f} {unit}")
