"""A pytest plugin that skips on Windows what needs POSIX.

A test is skipped as soon as it reaches for a signal, a terminal or a link that Windows lacks. One that needs POSIX in
another way, as for a shell or a file's mode, carries the marker `posix`.
"""

import sys

import pytest

_MISSING_NAMES = {"SIGKILL", "SIGSTOP", "SIGCONT", "spawn", "run"}
_MAY_NOT_LINK = 1314  # Windows' ERROR_PRIVILEGE_NOT_HELD
_REASON = "it needs POSIX"


def pytest_runtest_setup(item):
    if sys.platform == "win32" and item.get_closest_marker("posix"):
        pytest.skip(_REASON)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if sys.platform == "win32" and report.failed and call.excinfo and _is_for_lack_of_posix(call.excinfo.value):
        report.outcome = "skipped"
        report.longrepr = (str(item.path), item.location[1], f"Skipped: {_REASON}")
    return report


def _is_for_lack_of_posix(error):
    if isinstance(error, AttributeError):
        return getattr(error.obj, "__name__", "") in ("signal", "pexpect") and error.name in _MISSING_NAMES
    return getattr(error, "winerror", None) == _MAY_NOT_LINK
