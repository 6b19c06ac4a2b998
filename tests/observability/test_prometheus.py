"""The files and queries of docs/metrics.md, in a real Prometheus."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlencode

import gradnet
from tests.observability.support import PAGE, file_in_page, promtool
from tests.support import http
from tests.support.group import full
from tests.support.processes import Process, program
from tests.support.waiting import until


def test_prometheus_scrapes_with_the_monitor_token(coordinator, stopped_later, tmp_path):
    hub = coordinator(token="secret", monitor_token="watch", min_peers=2)
    config = file_in_page("prometheus.yml").replace("127.0.0.1:7700", str(hub.server.address))
    config = config.replace("5s", "200ms") + "global: {evaluation_interval: 200ms}\n"
    (tmp_path / "prometheus.yml").write_text(config)
    (tmp_path / "alerts.yml").write_text(file_in_page("alerts.yml"))
    (tmp_path / "monitor-token").write_text("watch\n")
    promtool("check", "config", "prometheus.yml", cwd=tmp_path)
    words = [program("prometheus"), "--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    server = stopped_later(Process([*words, "--web.listen-address=127.0.0.1:0"], cwd=tmp_path))
    address = server.expect(r'msg="Listening on".* address=(\S+)')[1]
    server.expect("ready to receive web requests")

    def ask(query):
        answer = http.get(f"http://{address}/api/v1/query?{urlencode({'query': query})}")
        return [float(series["value"][1]) for series in answer["data"]["result"]]

    until(lambda: ask('up{job="gradnet"}') == [1])
    with gradnet.connect(hub.url, name="a", token="secret") as a:
        with gradnet.connect(hub.url, name="b", token="secret") as b, ThreadPoolExecutor() as pool:
            for _ in range(3):
                list(pool.map(lambda p: p.aggregate(full(9, 1), scalars={"loss": 0.5}), [a, b]))
        until(lambda: ask("gradnet_committed_steps_total") == [3])
        assert ask('gradnet_scalar{name="loss"}') == [0.5]
        queries = re.findall(r"^\| .*\? \| `(.*)` \|$", PAGE, re.MULTILINE)
        assert len(queries) == 5
        for query in queries:
            assert min(ask(query)) >= 0, query
        until(lambda: ask('ALERTS{alertname="GradnetPaused"}') == [1])
        assert ask("ALERTS") == [1]


def test_each_alert_fires_on_its_trouble_and_none_on_a_healthy_or_finished_run(tmp_path):
    def state(name):
        return {f'gradnet_run_state{{state="{name}"}}': "1x30"}

    steps, lost = "gradnet_committed_steps_total", "gradnet_lost_peers_total"
    cases = [
        ("GradnetDown", {'up{job="gradnet"}': "0x30"}),
        ("GradnetPaused", state("paused") | {steps: "7x30"}),
        ("GradnetStalled", state("running") | {steps: "7x30"}),
        ("GradnetAbandoned", state("idle") | {lost: "0x20 4x10"}),
        ("GradnetStraggler", {'gradnet_peer_straggling{peer="a",cause="network"}': "1x30"}),
        ("GradnetCrashLoop", {'gradnet_peer_lost_total{peer="a"}': "1+1x30"}),
        (None, state("running") | {steps: "0+1x15 0+1x15", lost: "0+1x30"}),
        (None, state("idle") | {steps: "7x30", lost: "1x30"}),
    ]
    tests = [
        {
            "interval": "1m",
            "input_series": [{"series": key, "values": values} for key, values in series.items()],
            "promql_expr_test": [
                {
                    "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
                    "eval_time": "30m",
                    "exp_samples": [{"labels": f'{{alertname="{name}"}}', "value": 1}] * bool(name),
                }
            ],
        }
        for name, series in cases
    ]
    (tmp_path / "alerts.yml").write_text(file_in_page("alerts.yml"))
    (tmp_path / "tests.yml").write_text(json.dumps({"rule_files": ["alerts.yml"], "tests": tests}))
    promtool("test", "rules", "tests.yml", cwd=tmp_path)


def test_prometheus_verifies_a_generated_certificate(coordinator, stopped_later, tmp_path):
    hub = coordinator(token="a", monitor_token="watch", advertise="127.0.0.1", state_dir=tmp_path)
    copy = re.search(r"`openssl (x509 .*?)`", PAGE)[1].split()
    assert stopped_later(Process([program("openssl"), *copy], cwd=tmp_path)).wait() == 0
    config = file_in_page("prometheus.yml").replace("127.0.0.1:7700", str(hub.server.address))
    config += "".join(
        f"    {line}\n" for line in re.findall(r"`((?:scheme|tls_config): .*?)`", PAGE)
    )
    assert "https" in config
    (tmp_path / "prometheus.yml").write_text(config.replace("5s", "200ms"))
    (tmp_path / "alerts.yml").write_text(file_in_page("alerts.yml"))
    (tmp_path / "monitor-token").write_text("watch\n")
    words = [program("prometheus"), "--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    server = stopped_later(Process([*words, "--web.listen-address=127.0.0.1:0"], cwd=tmp_path))
    address = server.expect(r'msg="Listening on".* address=(\S+)')[1]
    server.expect("ready to receive web requests")
    url = f"http://{address}/api/v1/query?{urlencode({'query': 'up == 1'})}"
    until(lambda: http.get(url)["data"]["result"])
