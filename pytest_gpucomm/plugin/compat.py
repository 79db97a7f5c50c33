"""All uses of the private names of pytest and of its plugins.

This module is imported only in a run that has tests of this plugin.
"""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial, partialmethod
from importlib import import_module
from operator import attrgetter
from random import Random
from types import MethodType, ModuleType
from typing import Any, NamedTuple

import pytest

_pytest: Any = import_module("_pytest")

# These names are used while a test runs, where a missing name would look like a failure of the test. `require_names`
# therefore checks for them before any test starts.
_MODULE_NAMES = ("_code.filter_traceback", "_io.TerminalWriter", "runner.call_and_report", "python.Module._getobj")
_ITEM_NAMES = ("_report_sections", "session._setupstate.teardown_exact", "session._setupstate.stack")
# The attribute that holds the expected exception types: in pytest 8.4, in older pytest, and in unittest.
_EXPECTED_TYPES = ("expected_exceptions", "expected_exception", "expected")
_FUNCTION_NAMES = ("_request", "_initrequest", "_fixtureinfo.name2fixturedefs")

STRICT_XPASS = "[XPASS(strict)]"  # pytest starts its failure message with this if a test passes despite a strict xfail.


@contextmanager
def _private_names() -> Iterator[None]:
    try:
        yield
    except (AttributeError, TypeError) as error:
        raise pytest.UsageError(
            f"pytest-gpucomm needs something that pytest {pytest.__version__} or one of its plugins no longer has "
            f"({error}): upgrade pytest-gpucomm, or go back to an older release of those"
        ) from None


@_private_names()
def require_names(item: pytest.Item) -> None:
    attrgetter(*_MODULE_NAMES)(_pytest)
    attrgetter(*_ITEM_NAMES, *_FUNCTION_NAMES if isinstance(item, pytest.Function) else ())(item)
    skip_at_test("")


def skip_at_test(reason: str) -> BaseException:
    """Return a skip exception that pytest reports at the test's location, not at a line of this plugin."""
    return pytest.skip.Exception(reason, _use_item_location=True)


def fixture_definitions(item: pytest.Item) -> dict[str, Any]:
    """Return the definitions of each of the test's fixtures. The last definition of a name is the one in effect.

    If pytest no longer has the private attribute, the result is empty. The fixtures may all be the project's own, so
    the run continues, and stops only when a fixture of this plugin is set up.
    """
    definitions: dict[str, Any] | None = getattr(getattr(item, "_fixtureinfo", None), "name2fixturedefs", None)
    if definitions is None and isinstance(item, pytest.Function) and not item.config.pluginmanager.has_plugin(__name__):
        item.config.pluginmanager.register(_StopAtOurFixtures(item), __name__)
    return definitions or {}


class _StopAtOurFixtures(NamedTuple):
    item: pytest.Item

    @pytest.hookimpl(tryfirst=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> None:
        try:
            if getattr(fixturedef.func, "__module__", "").startswith("pytest_gpucomm."):
                require_names(self.item)
        except pytest.UsageError as error:
            pytest.exit(str(error), pytest.ExitCode.USAGE_ERROR)


@_private_names()
def give_way_to_other_fixtures(session: Any, package: str) -> None:
    """Let any other fixture of the same name override a fixture of `package`.

    pytest uses the last definition of a name, so this function sorts the definitions from `package` first.
    """
    manager = session._fixturemanager
    all_definitions = manager.getfixturedefs

    def definitions(name: str, node: object) -> Any:
        found = all_definitions(name, node)
        return found and sorted(found, key=lambda each: not getattr(each.func, "__module__", "").startswith(package))

    manager.getfixturedefs = definitions


def is_ours_or_pytests(definition: Any) -> bool:
    return getattr(definition.func, "__module__", "").startswith(("pytest_gpucomm.", "_pytest."))


class ImportedModule(pytest.Module):
    """A module that is imported by name from `package`, whatever the project's import mode."""

    package: str

    def _getobj(self) -> ModuleType:
        return import_module(f"{self.package}.{self.path.stem}")


@contextmanager
def without_the_projects_fixtures(session: Any) -> Iterator[None]:
    """Hide the project's fixtures. Those of a conftest.py in the rootdir would also apply to the built-in tests."""
    with _private_names():
        manager = session._fixturemanager
        all_definitions, all_autouse = manager.getfixturedefs, manager._getautousenames

    def definitions(name: str, node: object) -> tuple[Any, ...] | None:
        return tuple(filter(is_ours_or_pytests, all_definitions(name, node) or ())) or None

    manager.getfixturedefs = definitions
    manager._getautousenames = lambda node: (name for name in all_autouse(node) if definitions(name, node))
    try:
        yield
    finally:
        manager.getfixturedefs, manager._getautousenames = all_definitions, all_autouse


def run_phases(item: Any, keep: object) -> Iterator[pytest.TestReport]:
    """Run a test, and yield each phase's report before the next phase starts.

    Unlike pytest's own protocol, this function can run the same item repeatedly. `keep` is the next item, or the
    collector whose fixtures must stay set up.
    """
    run: Callable[..., pytest.TestReport] = _pytest.runner.call_and_report
    has_request = hasattr(item, "_request")
    if has_request and not item._request:
        item._initrequest()
    properties = list(item.user_properties)
    try:
        yield (setup := run(item, "setup", log=False))
        if setup.passed and not item.config.getoption("setuponly", False):
            yield run(item, "call", log=False)
        yield run(item, "teardown", log=False, nextitem=keep)
    finally:
        item.user_properties[:] = properties
        item._report_sections.clear()
        if has_request:
            item._request, item.funcargs = False, None
            _renew_instance(item)


def _renew_instance(item: Any) -> None:
    """Give a test method a new instance of its class for its next run.

    A unittest method is left alone, because unittest creates the instance itself. So is a Hypothesis test, because
    Hypothesis forbids a change of instance.
    """
    method = vars(item).get("_obj")
    if type(item) is not pytest.Function or not isinstance(method, MethodType) or hasattr(method, "hypothesis"):
        return
    if type(method.__self__) is item.cls:
        item._instance = type(method.__self__)()
        item._obj = MethodType(method.__func__, item._instance)


def tear_down(session: pytest.Session, keep: pytest.Item | None) -> pytest.CallInfo[None]:
    """Tear down the fixtures in this process that the item `keep` does not share."""
    return pytest.CallInfo.from_call(
        lambda: session._setupstate.teardown_exact(keep), "teardown", reraise=(KeyboardInterrupt, pytest.exit.Exception)
    )


@_private_names()
def tear_down_in_parent(item: pytest.Item, nextitem: pytest.Item | None) -> pytest.TestReport | None:
    """After a test ran on ranks, tear down the fixtures that earlier tests set up in the pytest process."""
    if not item.session._setupstate.stack:
        return None
    capture = item.config.pluginmanager.get_plugin("capturemanager")
    with capture.item_capture("teardown", item) if capture else nullcontext():
        call = tear_down(item.session, nextitem)
    return pytest.TestReport.from_item_and_call(item, call)


@_private_names()
def observe_expected_errors(
    patch: pytest.MonkeyPatch, observe: Callable[[BaseException, tuple[Any, ...]], None]
) -> None:
    """Call `observe(error, expected)` when an error ends a block of `raises`, `RaisesGroup` or `assertRaises`."""
    from unittest import TestCase  # It is slow to import, and not every caller of this module runs a test.

    def leave(self: Any, *ending: Any, original: Callable[..., object]) -> object:
        __tracebackhide__ = True
        expected = next(getattr(self, name) for name in _EXPECTED_TYPES if hasattr(self, name))
        if ending[1] is not None:
            observe(ending[1], expected if isinstance(expected, tuple) else (expected,))
        return original(self, *ending)

    contexts: tuple[Any, ...] = (
        type(pytest.raises(Exception)),
        type(TestCase().assertRaises(Exception)),
        getattr(pytest, "RaisesGroup", None),
    )
    for context in filter(None, contexts):
        patch.setattr(context, "__exit__", partialmethod(leave, original=context.__exit__))


@_private_names()
def basetemp(config: Any) -> str:
    return str(config._tmp_path_factory.getbasetemp())


@_private_names()
def option_actions(config: Any) -> Any:
    """Return argparse's action for each option string."""
    return config._parser.optparser._option_string_actions


@_private_names()
def expected_failure(item: pytest.Item) -> str | None:
    """Return the reason of an `xfail` mark that accepts any failure."""
    mark = _pytest.skipping.evaluate_xfail_marks(item)
    return mark.reason if mark and mark.raises is None and not item.config.option.runxfail else None


def mute_terminal(config: pytest.Config) -> None:
    if reporter := config.pluginmanager.get_plugin("terminalreporter"):
        nowhere = open(os.devnull, "w", encoding="utf-8")  # noqa: SIM115
        config.add_cleanup(nowhere.close)
        reporter._tw = _pytest._io.TerminalWriter(nowhere)


def stop_writing_cache(config: pytest.Config) -> None:
    for name in filter(config.pluginmanager.has_plugin, ("lfplugin", "nfplugin")):
        config.pluginmanager.unregister(name=name)


@_private_names()
def take_over_timeout(item: pytest.Item) -> dict[str | None, float]:
    """Cancel pytest-timeout's timer, which would end the pytest process instead of the ranks.

    Return the timer's limit in seconds, keyed by "call" if it covers only that phase, or by None if it covers the whole
    test. The result is empty if the test has no limit.
    """
    plugin: Any = item.config.pluginmanager.get_plugin("timeout")
    if not hasattr(plugin, "pytest_timeout_set_timer") or not (found := plugin._get_item_settings(item)).timeout:
        return {}
    item.config.hook.pytest_timeout_cancel_timer(item=item)
    return {"call" if found.func_only else None: found.timeout} if found.timeout > 0 else {}


@_private_names()
def save_coverage(config: pytest.Config, *, last: bool = False) -> None:
    """Save this rank's coverage data, for pytest-cov in the pytest process to combine and report."""
    plugin = config.pluginmanager.get_plugin("_cov")
    if plugin and plugin.cov_controller:
        if last:
            plugin.cov_controller.cov.stop()
        plugin.cov_controller.cov._no_warn_slugs.update(("no-data-collected", "module-not-imported"))
        plugin.cov_controller.cov.save()
        if last:
            plugin.cov_controller = None
            plugin.options.cov_report, plugin.options.cov_fail_under = {}, None


@_private_names()
def steer_hypothesis(
    patch: pytest.MonkeyPatch, seed: int, adjust: Callable[[Any], Any], drive: Callable[[Any, Any], None]
) -> None:
    """Patch Hypothesis so that the caller controls how a test's examples run.

    `seed` is used for every test whose author has not set a seed. `adjust` takes a test's settings and returns the
    settings to use.

    `drive(run_all, settings)` is called to run the generated examples. It must call `run_all(settings, wrapper)`, which
    runs each example by passing it to `wrapper` as a function with no arguments.
    """
    core: Any = import_module("hypothesis.core")

    class Run(core.StateForActualGivenExecution):  # type: ignore[misc]
        def __init__(self, *arguments: object, **options: object) -> None:
            super().__init__(*arguments, **options)
            self.settings: Any = adjust(self.settings)
            if self.wrapped_test._hypothesis_internal_use_generated_seed is not None:
                self.random, self.wrapped_test._hypothesis_internal_use_generated_seed = Random(seed), None

        def run_engine(self) -> None:
            __tracebackhide__ = True
            drive(self.run_all, self.settings)

        def run_all(self, settings: object, wrapper: Callable[..., object]) -> None:
            self.settings, once = settings, super().execute_once
            # A state machine describes its steps only in a final run.
            self.execute_once = lambda *arguments, **options: wrapper(
                partial(once, *arguments, **options | {"is_final": True})
            )
            super().run_engine()

    patch.setattr(core, "StateForActualGivenExecution", Run)
    # Newer releases also draw the constants of the project's imported modules, which may differ between ranks.
    providers: Any = sys.modules.get("hypothesis.internal.conjecture.providers")
    if hasattr(providers, "Constants"):
        patch.setattr(providers, "_get_local_constants", providers.Constants, raising=False)


def traceback(failure: pytest.ExceptionInfo[BaseException]) -> str:
    """Format a traceback without pytest's own frames."""
    failure.traceback = failure.traceback.filter(_pytest._code.filter_traceback) or failure.traceback
    return str(failure.getrepr(style="short"))


@_private_names()
def terminate_worker(node: Any) -> None:
    if node.gateway.spec.popen and (process := getattr(node.gateway._io, "popen", None)):
        process.terminate()
