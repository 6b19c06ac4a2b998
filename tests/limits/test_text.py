"""What peers say stays text, in logs and in terminal tables."""

import io
import logging

import pytest
from rich.console import Console

import gradnet
from gradnet.cli.tables import peers_table, stats_table
from gradnet.monitor.reports import BackwardPassStats, PeerReport
from tests.support.group import STREAMED, full
from tests.support.raw import RawPeer, contribute, encode, hello
from tests.support.waiting import until_async

MARKUP = "[/x][link=http://x]y[/link]:smile:%s"
TRICKS = ["\x1b[2J", "\x1b]0;title\x07", "\x9b2J", "\n", "\r", "\u2028", "\u202e", "\u2066", "\0"]
HOSTILE = "said" + "".join(TRICKS)


def printed(table):
    console = Console(file=io.StringIO(), width=1000)
    console.print(table)
    return console.file.getvalue()


@pytest.mark.parametrize("trick", TRICKS, ids=ascii)
async def test_a_name_with_a_control_character_is_refused_at_both_ends(coordinator, trick):
    hub = coordinator()
    with pytest.raises(gradnet.ConfigError, match="printable") as refusal:
        gradnet.connect(hub.url, name=f"a{trick}b")
    async with RawPeer(hub.url) as raw:
        await raw.send(hello(f"a{trick}b"))
        assert "printable" in (await raw.expect("Dismissed"))["reason"]
    assert str(refusal.value).isprintable()


@pytest.mark.parametrize(
    "frame",
    [
        lambda **_: contribute(2, scalars={HOSTILE: 1.0}),
        lambda **_: encode(HOSTILE),
        lambda **place: contribute(0, layout=[[[HOSTILE], "d", "float32", [2]]], **place),
    ],
    ids=["scalar", "kind", "tensor"],
)
async def test_a_refusal_that_quotes_a_peer_is_one_plain_line(group, caplog, frame):
    hub, a = await group("a", heartbeat_timeout="1h")
    digest = (await a.aggregate(full(2, 1))).digest
    async with RawPeer(hub.url) as raw:
        await raw.join("raw")
        await raw.send(frame(step=2, previous=digest))
        await until_async(lambda: "said" in caplog.text)
        reasons = [peer["reason"] or "" for peer in hub.get("/peers")]
    assert all(text.isprintable() for text in [*caplog.messages, *reasons])


async def test_the_reason_for_a_broken_stream_is_one_plain_line(coordinator, caplog):
    caplog.set_level(logging.INFO, "gradnet")
    async with RawPeer(coordinator(heartbeat_timeout="1h").url) as raw:
        await raw.join(MARKUP)
        await raw.send(contribute(STREAMED))
        await raw.expect("Plan")
        await raw.send(encode("Interrupted", step=1, attempt=1, reason=HOSTILE))
        await raw.expect("Plan")
    assert f"the upload of {MARKUP} broke: said?[2J" in caplog.text
    assert all(text.isprintable() for text in caplog.messages)


async def test_tables_show_markup_as_it_is_and_no_control_character(group):
    hub, _ = await group([MARKUP])
    peer = PeerReport.model_validate(hub.get("/peers")[0] | {"reason": HOSTILE})
    stats = BackwardPassStats.model_validate(hub.stats() | {"needing_state": [MARKUP, HOSTILE]})
    for table in (peers_table([peer]), stats_table(stats)):
        lines = printed(table).split("\n")
        assert all(line.isprintable() for line in lines)
        assert any(MARKUP in line and "said?[2J?]0;title??2J??????" in line for line in lines)
