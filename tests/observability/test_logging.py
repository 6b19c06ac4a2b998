"""The log of the commands and of the library, as real processes write it."""

import json
import signal
import sys
import time
from datetime import datetime

import pytest

import gradnet
from tests.support.group import full
from tests.support.waiting import until

ONE_STEP = """
import logging, sys, numpy, gradnet
{before}
with gradnet.connect(sys.argv[1], name="a") as peer:
    peer.aggregate(numpy.ones(3))
logging.getLogger("gradnet.peer").info("a remark")
print(logging.root.level, len(logging.root.handlers), len(logging.getLogger("gradnet").handlers))
"""


def records(process):
    lines = [json.loads(line) for line in process.stderr.splitlines()]
    assert all(line.keys() >= {"time", "level", "logger", "message"} for line in lines)
    return lines


def run_and_stop(hub, name="a"):
    with gradnet.connect(hub.url, name=name) as peer:
        peer.aggregate(full(3, 1))
    run_id = until(lambda: not (stats := hub.stats())["members"] and stats["run_id"])
    hub.signal(signal.SIGTERM)
    assert hub.wait() == 0
    return run_id


@pytest.mark.parametrize("source", ["flag", "variable", "file"])
def test_the_coordinator_writes_json_lines_with_the_extras(daemon, monkeypatch, tmp_path, source):
    (tmp_path / "run.toml").write_text("log_format = 'json'")
    if source == "variable":
        monkeypatch.setenv("GRADNET_LOG_FORMAT", "JSON")
    settings = {"flag": {"log_format": "json"}, "file": {"config": tmp_path / "run.toml"}}
    hub, name = daemon(**settings.get(source, {})), 'é"%s\\'
    monkeypatch.delenv("GRADNET_LOG_FORMAT", raising=False)  # Or this process would obey it too.
    run_id = run_and_stop(hub, name)
    (left,) = [line for line in records(hub) if line.get("event") == "left"]
    assert abs(datetime.fromisoformat(left.pop("time")).timestamp() - time.time()) < 600
    assert left.pop("message").startswith(f"{name} left")
    expected = {"level": "info", "logger": "gradnet.coordinator", "event": "left", "peer": name}
    assert left == expected | {"step": 2, "run_id": run_id}
    assert hub.stdout == f"listening on {hub.url}\n"


@pytest.mark.parametrize(
    ("settings", "heard"),
    [
        ({"log_level": "debug"}, {"DEBUG", "INFO"}),
        ({}, {"INFO"}),
        ({"log_level": "WARNING"}, set()),
    ],
)
def test_the_level_decides_what_is_written(daemon, settings, heard):
    hub = daemon(**settings)
    run_and_stop(hub)
    assert {line.split()[2] for line in hub.stderr.splitlines()} == heard


def test_a_bad_value_is_one_line_that_names_it(command):
    process = command("reducer", env={"GRADNET_LOG_LEVEL": "warn"})
    assert (process.wait(), process.stderr.count("\n")) == (2, 1)
    assert "'warn' for GRADNET_LOG_LEVEL" in process.stderr
    assert "did you mean warning?" in process.stderr


def test_the_error_that_ends_a_command_is_a_json_line(coordinator, command):
    busy = coordinator().server.address
    process = command("coordinator", f"--listen={busy}", "--log-format=json", "--log-level=error")
    assert process.wait() == 2
    (line,) = records(process)
    assert (line["level"], "already in use" in line["message"]) == ("error", True)


def test_a_reducer_names_itself(coordinator, command):
    hub = coordinator()
    reducer = command("reducer", hub.url, "--name=r", "--log-format=json")
    until(lambda: hub.stats()["reducers"])
    hub.stop()
    assert reducer.wait() == 0
    assert {(line["node"], line["logger"]) for line in records(reducer)} == {
        ("r", "gradnet.reducer")
    }


def test_tracebacks_and_warnings_take_one_line_each(script):
    process = script("""
        import logging, threading, warnings
        from gradnet.settings.models import LogConfig
        from gradnet.logs import log_as_command

        log_as_command(LogConfig(log_format="json", log_level="debug"))
        logging.getLogger("aiohttp").info("chatter")
        try:
            {}["two\\nlines"]
        except KeyError:
            logging.getLogger("asyncio").exception("caught\\u2028here")
        warnings.warn("careful")
        thread = threading.Thread(target=lambda: 1 / 0)
        thread.start()
        thread.join()
        raise ValueError("the\\nend")
    """)
    assert process.wait() == 1
    caught, warned, in_thread, uncaught = records(process)
    assert caught["traceback"].startswith("Traceback (most recent call last):\n")
    assert (warned["level"], "careful" in warned["message"]) == ("warning", True)
    assert "ZeroDivisionError" in in_thread["traceback"]
    assert (uncaught["level"], uncaught["traceback"][-19:]) == ("critical", "ValueError: the\nend")


def test_launch_hands_its_settings_to_built_in_workers(command):
    launch = command("launch", "-n2", "--epochs=1", "--log-format=json")
    assert launch.wait() == 0, launch.output
    writers = {(line["logger"], line.get("node")) for line in records(launch)}
    assert writers >= {("gradnet.launch", None), ("gradnet.coordinator", None)}
    assert writers & {("gradnet.job", "worker-1"), ("gradnet.job", "worker-2")}
    assert "stderr" not in {logger for logger, _ in writers}
    quiet = command("launch", "-n2", "--epochs=1", "--log-level=error")
    assert (quiet.wait(), quiet.stderr) == (0, "")


def test_launch_keeps_stderr_json_whatever_a_script_writes(coordinator, command):
    url = coordinator().url
    source = ONE_STEP.format(before="""print('50% {"a"', '[1]', sep='\\n', file=sys.stderr)""")
    worker = [sys.executable, "-c", source, url]
    launch = command("launch", "-n1", "--coordinator", url, "--log-format=json", "--", *worker)
    assert launch.wait() == 0, launch.output
    lines = [(line["logger"], line["message"]) for line in records(launch) if "node" in line]
    assert lines[:2] == [("stderr", '50% {"a"'), ("stderr", "[1]")]
    assert lines[-1] == ("gradnet.peer", "a remark")


def test_the_library_sets_nothing_up_and_a_healthy_peer_prints_one_line(coordinator, script):
    process = script(ONE_STEP.format(before=""), coordinator().url)
    assert (process.wait(), process.stdout, process.complaints) == (0, "30 0 0\n", "")
    assert process.stderr.count("a began run") == 1


def test_a_script_without_logging_is_still_told_why_it_waits(coordinator, script):
    hub = coordinator(min_peers=2)
    with gradnet.connect(hub.url, name="b"):
        process = script(ONE_STEP.format(before=""), hub.url)
        until(lambda: hub.stats()["pending_steps"])
    process.expect("the run is paused until peers join: 1 of min_peers=2")


def test_a_peers_json_line_tells_the_step_and_the_run(coordinator, script):
    hub = coordinator(min_peers=2)
    with gradnet.connect(hub.url, name="b"):
        process = script(ONE_STEP.format(before=""), hub.url, env={"GRADNET_LOG_FORMAT": "json"})
        until(lambda: hub.stats()["pending_steps"])
    line = json.loads(process.expect(r"(\{.*the run is paused.*\})")[1])
    assert (line["node"], line["step"], line["run_id"]) == ("a", 1, hub.stats()["run_id"])


@pytest.mark.parametrize(
    ("before", "variables", "line"),
    [
        ("", {"GRADNET_LOG_LEVEL": "info"}, " INFO a remark"),
        ("logging.basicConfig()", {"GRADNET_LOG_LEVEL": "info"}, "INFO:gradnet.peer:a remark"),
        ("logging.basicConfig()", {"GRADNET_LOG_FORMAT": "json"}, '"a remark", "node": "a"}'),
        ("gradnet.connect(sys.argv[1], log_format='json').close()", {}, '"a remark"'),
        ("gradnet.connect(sys.argv[1]).close()", {"GRADNET_LOG_FORMAT": "text"}, " INFO a remark"),
    ],
)
def test_a_script_logs_each_line_once_when_asked(coordinator, script, before, variables, line):
    process = script(ONE_STEP.format(before=before), coordinator().url, env=variables)
    assert process.wait() == 0
    assert (line in process.stderr, process.stderr.count("a remark")) == (True, 1), process.stderr
    assert process.stdout.startswith("30 ")


def test_importing_gradnet_loads_neither_prometheus_nor_pydantic(script):
    source = "import sys, gradnet.cli.main, gradnet.logs; print(*sys.modules)"
    process = script(source)
    assert process.wait() == 0
    assert not {"prometheus_client", "pydantic"} & set(process.stdout.split())
