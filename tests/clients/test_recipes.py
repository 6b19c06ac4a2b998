"""The recipes of release 0.1.0, which put the wrapper into Trainer and Lightning by hand."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.clients.support import HANG, RECIPES, finish, weights_of

pytestmark = pytest.mark.timeout(HANG)

ONE_RECORDED_STEP = """
    import sys
    import torch
    from torch.optim.optimizer import register_optimizer_step_pre_hook
    from tests.clients.recipes import with_transformers as example

    model, collate, paragraphs, _ = example.load()
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0

    def note_batch(module, arguments, keywords):
        pairs = zip(keywords["input_ids"], keywords["attention_mask"])
        record["texts"] += [ids[mask.bool()].tolist() for ids, mask in pairs]

    def note_gradient(*_):
        named = model.named_parameters()
        record["gradient"] = {name: p.grad.clone() for name, p in named if p.grad is not None}

    record = {"texts": []}
    model.register_forward_pre_hook(note_batch, with_kwargs=True)
    register_optimizer_step_pre_hook(note_gradient)
    example.train(model, collate, paragraphs, steps=1)
    torch.save(record, sys.argv[1])
"""


def clipped_gradient(texts):
    """Of the mean loss over all tokens, in one process, without padding. Also its former norm."""
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").requires_grad_(False)
    model.transformer.h[-1].requires_grad_(True)
    for ids in map(torch.tensor, texts):
        logits = model(ids[None]).logits[0]
        loss = torch.nn.functional.cross_entropy(logits[:-1], ids[1:], reduction="sum")
        (loss / predicted_tokens(texts)).backward()
    gradient = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
    norm = sum(tensor.double().square().sum() for tensor in gradient.values()).sqrt().item()
    return {name: tensor / max(norm, 1) for name, tensor in gradient.items()}, norm


def predicted_tokens(texts):
    return sum(len(ids) - 1 for ids in texts)


def test_under_lightning_a_late_joiner_stops_with_the_run_and_no_digit_is_lost(replace_a_peer):
    report, records = replace_a_peer(RECIPES / "with_lightning.py", "--epochs=2")
    assert report.score >= 90
    assert min(weights_of("joiner", records)) > 2
    assert sum(record["weight"] for record in records) == 2 * 4000


def test_a_late_joiner_stops_with_the_run(replace_a_peer):
    report, records = replace_a_peer(RECIPES / "with_transformers.py", "--steps=4")
    assert report.step == 4
    assert list(weights_of("joiner", records)) == [3, 4]


def test_weighting_by_tokens_gives_the_gradient_of_the_joined_batch(coordinator, script, tmp_path):
    hosted = coordinator(min_peers=2, heartbeat_timeout="1m", timeout="5m")
    processes = [
        script(
            ONE_RECORDED_STEP,
            tmp_path / name,
            env={"GRADNET_COORDINATOR": hosted.url, "GRADNET_NAME": name},
        )
        for name in "ab"
    ]
    for process in processes:
        finish(process)
    a, b = (torch.load(tmp_path / name) for name in "ab")
    assert predicted_tokens(a["texts"]) != predicted_tokens(b["texts"]), "weights wouldn't matter"

    expected, norm = clipped_gradient(a["texts"] + b["texts"])
    record = hosted.get("/steps/1")
    assert record["weight"] == predicted_tokens(a["texts"] + b["texts"])
    assert record["grad_norm"] == pytest.approx(norm, rel=1e-4)
    assert norm > 1, "clipping wouldn't matter"
    torch.testing.assert_close(a["gradient"], b["gradient"], rtol=0, atol=0)
    assert a["gradient"].keys() == expected.keys()
    # Single entries are sums that cancel, whose rounding depends on the number of threads.
    errors = [(a["gradient"][name] - ours).norm() / ours.norm() for name, ours in expected.items()]
    assert max(errors) < 1e-4
