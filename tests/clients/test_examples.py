"""The examples of the integrations, started as their docstrings and the manual say."""

import json
import re
import runpy
import sys

import peft
import pytest
import torch
from transformers import AutoTokenizer

from tests.clients.support import EXAMPLES, HANG, ROOT, common_report, finish
from tests.support.pages import sample, samples
from tests.support.processes import Process

pytestmark = pytest.mark.timeout(HANG)

CHATS = [
    [{"role": "user", "content": f"Say {n}."}, {"role": "assistant", "content": f"Très bien: {n}."}]
    for n in range(9)
]
LINES = [json.dumps({"messages": chat}, ensure_ascii=False) for chat in CHATS]


@pytest.fixture(scope="module")
def read():
    return runpy.run_path(str(EXAMPLES / "lora_chat.py"))["read"]


def test_lightning_learns(launch, tmp_path):
    assert common_report(launch("with_lightning.py", "--out", tmp_path), peers=2).score >= 94
    assert len(list(tmp_path.rglob("*.ckpt"))) == len(list(tmp_path.rglob("events.*"))) == 1


def test_accelerate_learns(launch):
    process = launch("with_accelerate.py")
    assert common_report(process, peers=2).score >= 94
    assert process.stdout.count("epoch 3:") == 1


def test_the_manuals_added_lines_are_those_of_the_examples():
    names = ("lora_chat.py", "with_accelerate.py", "with_lightning.py")
    examples = "".join((EXAMPLES / name).read_text() for name in names)
    diffs = [each.text for each in samples("diff") if each.page in ("frameworks", "README")]
    added = [line[1:].strip() for diff in diffs for line in diff.splitlines() if line[:1] == "+"]
    assert len(added) >= 5
    for line in added:
        assert line.rstrip("),") in examples


def test_three_unequal_peers_join_by_an_invitation_and_peft_loads_the_adapter(
    command, stopped_later, tmp_path
):
    (tmp_path / "chats.jsonl").write_text("\n".join(LINES))
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    hub = command("coordinator", "--listen=0.0.0.0:0", "--advertise=127.0.0.1", "--start-peers=3")
    invitation = hub.expect(r"invitation (\S+)")[1]
    _, *words, _ = sample("frameworks", "lora_chat.py chats.jsonl").text.splitlines()[-1].split()
    peers = [
        stopped_later(
            Process([sys.executable, *words, n], {"GRADNET_COORDINATOR": invitation}, tmp_path)
        )
        for n in (2, 1, 1)
    ]
    ends = {re.search(r"step (\d+) .* loss (\S+)", finish(peer).stdout).groups() for peer in peers}
    ((steps, loss),) = ends
    assert steps == "2"

    model = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter", dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "adapter")
    ids = tokenizer.apply_chat_template(CHATS[7], return_tensors="pt")["input_ids"]  # Held out.
    prompt = tokenizer.apply_chat_template(CHATS[7][:1], add_generation_prompt=True)["input_ids"]
    labels = ids.masked_fill(torch.arange(ids.shape[1]) < len(prompt), -100)
    assert model(ids, labels=labels).loss.item() == pytest.approx(float(loss), abs=1e-3)
    with model.disable_adapter():
        assert model(ids, labels=labels).loss.item() > float(loss) + 0.01


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_from_windows_gives_the_same_conversations(read, tmp_path, encoding):
    (path := tmp_path / "chats.jsonl").write_bytes("\r\n\r\n".join([*LINES, ""]).encode(encoding))
    assert read(path) == [{"prompt": chat[:1], "completion": chat[1:]} for chat in CHATS]


@pytest.mark.parametrize(
    "line", ["{", '{"text": "x"}', json.dumps({"messages": CHATS[0][::-1]}), "[1]"]
)
def test_a_bad_line_is_named(read, tmp_path, line):
    (path := tmp_path / "chats.jsonl").write_text("\n".join([LINES[0], line]))
    with pytest.raises(SystemExit, match="line 2: expected"):
        read(path)


def test_importing_gradnet_imports_no_framework(script):
    source = """
        import sys
        import gradnet, gradnet.torch
        assert not {"accelerate", "lightning", "transformers"} & sys.modules.keys()
    """
    finish(script(source))
