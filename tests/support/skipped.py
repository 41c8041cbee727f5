"""A pytest plugin: `--quick` skips the tests marked `slow`, and every run ends by saying what it skipped and why."""

import re
from collections import Counter, defaultdict
from pathlib import PurePosixPath

import pytest

_FILES_NAMED = 3  # a longer list gives way to its folders


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="skip the tests marked slow")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--quick"):
        for item in items:
            if item.get_closest_marker("slow"):
                item.add_marker(pytest.mark.skip(reason="slow; `make test-all` runs these too"))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_terminal_summary(terminalreporter):
    result = yield  # so that this comes after pytest's own sections
    by_reason = defaultdict(list)
    for report in terminalreporter.stats.get("skipped", []):
        by_reason[_reason(report)].append(report)
    if by_reason:
        terminalreporter.section("skipped, and why")
    for reason, reports in sorted(by_reason.items(), key=lambda entry: -len(entry[1])):
        terminalreporter.line(f"{reason}\n    {_how_many(reports)} in {_where(reports)}")
    return result


def _reason(report):
    reason = report.longrepr[2].removeprefix("Skipped: ")
    return re.sub(r"^could not import '.+?': No module named '(.+?)'$", r"needs \1", reason)


def _how_many(reports):
    counts = Counter("whole file" if report.when == "collect" else "test" for report in reports)
    return " and ".join(f"{count} {unit}{'s' * (count > 1)}" for unit, count in counts.items())


def _where(reports):
    files = {report.fspath for report in reports}
    return ", ".join(sorted(files if len(files) <= _FILES_NAMED else {f"{PurePosixPath(f).parent}/" for f in files}))
