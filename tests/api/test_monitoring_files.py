"""The Grafana dashboard and the alert rules in deploy/ name only what a gateway really exposes."""

import asyncio
import json
import re
from collections import defaultdict
from pathlib import Path

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.support import tiny
from tests.support.clusters import SPLIT, local_cluster
from tests.support.http import exchange

ROOT = Path(__file__).parents[2]
DASHBOARD = json.loads((ROOT / "deploy/grafana-dashboard.json").read_text())
PANELS = [panel for panel in DASHBOARD["panels"] if panel["type"] != "row"]
GROUPS = yaml.safe_load((ROOT / "deploy/prometheus-alerts.yaml").read_text())["groups"]
RULES = [rule for group in GROUPS for rule in group["rules"]]

TARGET_LABELS = {"job", "instance"}
"""Prometheus adds these labels to every series, and makes the metric `up`."""
GROUPING = re.compile(r"\b(by|on) \(([^)]*)\)")
SELECTOR = re.compile(r"(?<![\w.])(?!(?:and|or|unless)\b)([A-Za-z_]\w*+)(?!\s*\()(?:\{([^}]*)\})?")
MATCHER = re.compile(r'(\w+)(?:=~|!~|!=|=)"([^"]*)"')


@pytest.fixture(scope="module")
def exposed(tiny_folder):
    """Map each metric to its labels, and each label to its values, for a cluster with workers in each bad state."""

    async def scrape():
        async with local_cluster(tiny_folder, decode=2) as cluster:
            await cluster.client.generate(tiny.prompt(65, "monitored"), max_tokens=3, **SPLIT)
            _, _, healthy = await exchange(f"{cluster.url}/metrics")
            gateway = cluster.service.gateway
            gateway.workers["decode-0"].close("lost")
            gateway.workers["decode-1"].close("silent")
            return healthy, gateway.metrics.exposition(None).decode()

    metrics = {"up": {}}
    for text in asyncio.run(scrape()):
        for sample in (sample for family in text_string_to_metric_families(text) for sample in family.samples):
            labels = metrics.setdefault(sample.name, defaultdict(set))
            for label, value in sample.labels.items():
                labels[label].add(value)
    return metrics


def unknown_names(exposed, query, shown_labels=()):
    """Return the metrics, labels and label values that a query names, and the gateway does not expose."""
    unknown = []
    available = set(TARGET_LABELS)
    for metric, matchers in SELECTOR.findall(re.sub(r"\[[^]]*]", "", GROUPING.sub("", query))):
        if metric not in exposed:
            unknown.append(metric)
            continue
        available |= exposed[metric].keys()
        for label, values in MATCHER.findall(matchers):
            if label not in TARGET_LABELS:
                known = exposed[metric].get(label, ())
                unknown += [f"{label}={value}" for value in values.split("|") if value not in known]
    groupings = [(word, labels.split(", ")) for word, labels in GROUPING.findall(query)]
    unknown += [label for _, labels in groupings for label in labels if label not in available]
    in_result = next((labels for word, labels in groupings if word == "by"), available)
    return unknown + [label for label in shown_labels if label not in in_result]


def test_the_dashboard_names_only_what_is_exposed(exposed):
    for panel in PANELS:
        assert panel["targets"], panel["title"]
        for target in panel["targets"]:
            shown = re.findall(r"{{(\w+)}}", target.get("legendFormat", ""))
            assert not unknown_names(exposed, target["expr"], shown), panel["title"]
    [_, job] = DASHBOARD["templating"]["list"]
    assert re.fullmatch(r"label_values\((\w+), job\)", job["query"])[1] in exposed


def test_the_alerts_name_only_what_is_exposed(exposed):
    for rule in RULES:
        shown = re.findall(r"\$labels\.(\w+)", " ".join(rule["annotations"].values()))
        assert not unknown_names(exposed, rule["expr"], shown), rule["alert"]


@pytest.mark.parametrize(
    ("query", "shown", "unknown"),
    [
        ("rate(kvrelay_request_total[5m]) > 0.5", [], ["kvrelay_request_total"]),
        ("kvrelay_ready or vllm_ready", [], ["vllm_ready"]),
        ('kvrelay_worker{job="a",state=~"dead|gone"}', [], ["state=gone"]),
        ('kvrelay_requests_total{status="failed"}', [], ["status=failed"]),
        ("sum by (job, tenant) (kvrelay_requests_total)", [], ["tenant"]),
        ("max by (job) (kvrelay_worker)", ["worker"], ["worker"]),
    ],
)
def test_a_wrong_name_would_be_noticed(exposed, query, shown, unknown):
    assert unknown_names(exposed, query, shown) == unknown


def test_every_panel_follows_the_dashboards_variables():
    assert len({panel["id"] for panel in DASHBOARD["panels"]}) == len(DASHBOARD["panels"])
    for panel in PANELS:
        assert panel["datasource"] == {"type": "prometheus", "uid": "${datasource}"}
        for target in panel["targets"]:
            assert target["expr"].count("kvrelay_") == target["expr"].count('{job="$job"')


def test_the_manual_lists_every_alert():
    manual = (ROOT / "docs/operations.md").read_text()
    assert set(re.findall(r"`(Kvrelay\w+)`", manual)) == {rule["alert"] for rule in RULES}
